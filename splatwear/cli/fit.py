"""The fit, validate, test and predict commands."""

import argparse
import atexit
import gc
import logging
import warnings

import torch
from lightning.pytorch.cli import SaveConfigCallback

from splatwear.callbacks.duration import ReportExpectedDuration
from splatwear.training.config import TrainingConfig
from splatwear.training.profiles import PROFILES, layer_configs, log_on_rank_zero
from splatwear.training.runner import TrainingRun

# Advice that does not apply to these commands, and deprecations inside Lightning itself.
_IRRELEVANT_WARNINGS = (
    ".*does not have many workers",
    ".*LeafSpec",
    "Grad strides do not match",
    ".*functional.all_gather is deprecated",
)
_IRRELEVANT_MESSAGES = ("💡 Tip:", "GPU available:", "TPU available:")


def run_training(arguments: list[str]) -> None:
    """Run the command line `arguments`, which start with fit, validate, test or predict."""
    command, *options = arguments
    parser = argparse.ArgumentParser(prog=f"splatwear {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--profile", type=str.lower, choices=PROFILES, default="auto")
    layering, overrides = parser.parse_known_args(options)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_relevant)
    atexit.register(_destroy_process_group)
    with warnings.catch_warnings():
        for message in _IRRELEVANT_WARNINGS:
            warnings.filterwarnings("ignore", message)
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="lightning")
        _run_config(TrainingConfig(layer_configs(layering.config, layering.profile), overrides, command))


def _run_config(config: TrainingConfig) -> None:
    run = TrainingRun(config, [ReportExpectedDuration()])
    if config["ckpt_path"] == "last" and run.checkpoint_path is not None:
        if config.command == "fit" and 0 <= run.trainer.max_steps <= run.checkpoint_step:
            log_on_rank_zero(
                f"{run.checkpoint_path} has finished its {run.checkpoint_step} steps. "
                "Raise --trainer.max_steps to resume it."
            )
            raise SystemExit(0)
        log_on_rank_zero(f"Using {run.checkpoint_path}, from step {run.checkpoint_step}.")
    if not config["trainer.fast_dev_run"]:
        # A config that named the checkpoint that `fit` resumed would later load those stale weights.
        saved_path = None if config.command == "fit" or run.checkpoint_path is None else str(run.checkpoint_path)
        saved = config.replace({"ckpt_path": saved_path, "weights_only": True})
        run.trainer.callbacks.append(SaveConfigCallback(saved.parser, saved.config))  # type: ignore[attr-defined]
    run.execute()


def _is_relevant(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_IRRELEVANT_MESSAGES)


def _destroy_process_group() -> None:
    """Lightning leaves gloo's threads running, and one that frees a tensor while Python exits aborts the process."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        gc.collect()  # Remaining references from the DDP wrapper would keep the group alive.
        torch.distributed.destroy_process_group()
