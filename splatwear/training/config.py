"""The config parser behind `fit`, `validate`, `test`, `predict`, `tryon` and `evaluate`."""

import argparse
import copy
import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from jsonargparse import Namespace
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from splatwear.callbacks.periodic_checkpoint import CHECKPOINT_INTERVAL_SECONDS
from splatwear.training.process_state import isolate_seeding, suppress_lightning_output
from splatwear.training.profiles import CONFIG_DIRECTORY
from splatwear.training.yaml_parsing import PARSER_MODE, format_parser_error, has_settings, unwrap_constructor_errors
from splatwear.utils.errors import SplatwearError

DEFAULT_ROOT_DIRECTORY = "runs"
_PROFILE_HELP = (
    "--profile auto|paper|cpu|quick sets the scale of the packaged configs. auto is paper on CUDA and cpu elsewhere, "
    "and quick is cpu's sizes on the fastest device. Further --config files override the profile, and options "
    "override them all."
)


class TrainingConfig(LightningCLI):
    """LightningCLI's parser, without its side effects: parsing neither seeds nor instantiates anything.

    Args:
        files: YAML files, later ones taking precedence.
        options: Command-line options such as `--trainer.max_steps=10`, which take precedence over all files.
        command: The `Trainer` method whose arguments, such as `ckpt_path`, are accepted too.
    """

    def __init__(self, files: Sequence[Path], options: Sequence[str] = (), command: str = "fit") -> None:
        self.command = command
        user_files = [path for path in files if not path.resolve().is_relative_to(CONFIG_DIRECTORY.resolve())]
        self._sources = " or ".join([*map(str, user_files), "the options"])
        parser_options = {"exit_on_error": False, "parser_mode": PARSER_MODE, "epilog": _PROFILE_HELP}
        arguments = [*(f"--config={path}" for path in files if has_settings(path)), *options]
        try:
            with isolate_seeding(), suppress_lightning_output():
                super().__init__(
                    args=arguments,
                    run=False,
                    parser_kwargs={"prog": f"splatwear {command}", **parser_options},
                    auto_configure_optimizers=False,
                )
        except argparse.ArgumentError as error:
            raise self.create_error(error) from error

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"trainer.default_root_dir": DEFAULT_ROOT_DIRECTORY})
        interval_help = "The longest time between checkpoints."
        parser.add_argument("--checkpoint_seconds", type=float, default=CHECKPOINT_INTERVAL_SECONDS, help=interval_help)
        skipped: set[Any] = self.subcommands()[self.command]
        self._command_argument_names = parser.add_method_arguments(Trainer, self.command, skip=skipped)

    def instantiate_classes(self) -> None:
        """Do nothing: callers instantiate only the sections that they need, with `instantiate`."""

    def __getitem__(self, key: str) -> Any:
        """Return the value of a dotted key, spelled in full, such as `data.init_args.size`."""
        return self.config[key]

    def replace(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with `values` set by their full dotted keys. A value may be an instantiated object."""
        updated = copy.copy(self)
        updated.config = self.config.clone()
        for key, value in values.items():
            updated.config[key] = value
        return updated

    def instantiate(self, section: Literal["model", "data", "trainer"]) -> Any:
        """Return a new LightningModule, a new datamodule or None, or the `Trainer`'s keyword arguments."""
        with unwrap_constructor_errors():
            return self.parser.instantiate(Namespace(**{section: self.config.clone().get(section)})).get(section)

    def get_command_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for the `Trainer` method `command`."""
        return {name: self.config[name] for name in self._command_argument_names}

    def list_classes(self, section: str) -> list[type]:
        """Return each class that a `class_path` under `section` names."""
        settings = self.config[section]
        return [pkgutil.resolve_name(value) for key, value in settings.items() if key.endswith("class_path")]

    def create_error(self, error: Exception) -> SplatwearError:
        """Return a one-line error for a setting that the parser or Lightning rejected."""
        return SplatwearError(
            f"{format_parser_error(error)}. Correct it in {self._sources}; --help lists the settings."
        )
