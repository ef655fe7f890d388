"""Build a Trainer, a model and its data from a config, and run or resume them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fsspec
from jsonargparse import Namespace
from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from splatwear.callbacks.checkpoint_files import find_last_checkpoint, last_checkpoint, read_checkpoint
from splatwear.callbacks.periodic_checkpoint import PeriodicCheckpoint
from splatwear.callbacks.safeguards import with_safeguards
from splatwear.training.config import DEFAULT_ROOT_DIRECTORY, TrainingConfig
from splatwear.training.profiles import log_on_rank_zero
from splatwear.utils.errors import SplatwearError

# Gloo has no exception class for a lost peer.
_LOST_RANK_PATTERN = re.compile(r"gloo.*(Connection closed by peer|Connection reset by peer|Broken pipe)")


class TrainingRun:
    """One call of a `Trainer` method, with every trainer setting of `config` applied. It seeds the process.

    Args:
        callbacks: Added to those of `config`.
        checkpoint_directory: Where checkpoints go, and where `ckpt_path: last` looks. By default it is the run's
            directory, and the search covers all runs of the same name.

    Attributes:
        checkpoint_path: The checkpoint that `execute` loads, if any.
        checkpoint_step: The number of steps that it has trained.
    """

    def __init__(
        self, config: TrainingConfig, callbacks: Sequence[Callback] = (), checkpoint_directory: Path | None = None
    ) -> None:
        self._config = config
        self.trainer = _create_trainer(config, callbacks, checkpoint_directory)
        self.checkpoint_path = self._resolve_checkpoint(checkpoint_directory)
        # Reading the checkpoint now reports a damaged one before any slow work.
        self.checkpoint_step = read_checkpoint(self.checkpoint_path)["global_step"] if self.checkpoint_path else 0
        if config["seed_everything"] is not False:
            seed_everything(config["seed_everything"], workers=True, verbose=False)
        self.model = config.instantiate("model")
        self.datamodule = config.instantiate("data")

    def execute(self) -> None:
        """Call the config's command: `fit`, `validate`, `test` or `predict`."""
        arguments = self._config.get_command_arguments() | {"ckpt_path": self.checkpoint_path, "weights_only": True}
        try:
            getattr(self.trainer, self._config.command)(self.model, datamodule=self.datamodule, **arguments)
        except MisconfigurationException as error:
            raise self._config.create_error(error) from error
        except RuntimeError as error:
            if _LOST_RANK_PATTERN.search(str(error)):
                raise SplatwearError("Another rank has stopped, so this one stops too. See its output.") from error
            if str(error).startswith("Error(s) in loading state_dict"):
                cause = str(error).splitlines()[1].strip()[:200].rstrip(". ")
                raise SplatwearError(
                    f"The checkpoint belongs to another model ({cause}). Pass its run's config.yaml to --config."
                ) from error
            raise

    def _resolve_checkpoint(self, directory: Path | None) -> Path | str | None:
        """With `last`, one command both starts and resumes a run, as a job that a scheduler restarts requires."""
        if self._config["ckpt_path"] != "last":
            return self._config["ckpt_path"]
        path = last_checkpoint(self.trainer) if directory is None else find_last_checkpoint(str(directory))
        if path is None and self._config.command != "fit":
            raise SplatwearError("No run of this config has a checkpoint here. Pass a file to --ckpt_path.")
        if path is None and directory is None:
            log_on_rank_zero("No run of this config has a checkpoint here, so a new run starts.")
        return path


def _create_trainer(
    config: TrainingConfig, callbacks: Sequence[Callback], checkpoint_directory: Path | None
) -> Trainer:
    arguments = vars(_move_loggers_to_root(config).instantiate("trainer"))
    callbacks = [*ensure_list(arguments["callbacks"] or []), *callbacks]
    interval = None if arguments["enable_checkpointing"] is False else config["checkpoint_seconds"]
    if interval is not None and checkpoint_directory is not None:
        callbacks.append(PeriodicCheckpoint(interval, checkpoint_directory))
    try:
        return Trainer(**arguments | {"callbacks": with_safeguards(callbacks, interval)})
    except (ValueError, MisconfigurationException) as error:
        raise config.create_error(error) from error


def _move_loggers_to_root(config: TrainingConfig) -> TrainingConfig:
    """Point each logger whose `save_dir` is still the default at `default_root_dir`, and check that both open."""
    updated, root = config.replace({}), config["trainer.default_root_dir"] or DEFAULT_ROOT_DIRECTORY
    loggers = [logger for logger in ensure_list(updated["trainer.logger"]) if isinstance(logger, Namespace)]
    for logger in loggers:
        if logger.get("init_args.save_dir") == DEFAULT_ROOT_DIRECTORY:
            logger["init_args.save_dir"] = root
    for directory in (root, *(logger.get("init_args.save_dir") for logger in loggers)):
        try:
            fsspec.url_to_fs(directory or ".")
        except (ImportError, ValueError) as error:
            raise SplatwearError(f"The run directory {directory} cannot be opened: {error}") from error
    return updated


def ensure_list(value: Any) -> list[Any]:
    """Wrap a single logger or callback, which Lightning accepts in place of a list."""
    return value if isinstance(value, list) else [value]
