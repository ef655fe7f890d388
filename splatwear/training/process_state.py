"""Context managers that keep Lightning's process-wide side effects from reaching a Python caller."""

import logging
import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch.utilities.seed import isolate_rng

_SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")


@contextmanager
def isolate_seeding() -> Iterator[None]:
    """Undo `seed_everything` on exit: restore the global generators and its environment variables."""
    previous = {name: os.environ[name] for name in _SEED_VARIABLES if name in os.environ}
    try:
        with isolate_rng():
            yield
    finally:
        for name in _SEED_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(previous)


@contextmanager
def suppress_lightning_output() -> Iterator[None]:
    """Hide Lightning's informational messages and its warnings."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


@contextmanager
def propagate_keyboard_interrupt() -> Iterator[None]:
    """Convert the `SystemExit` that a trainer raises on Ctrl-C back into `KeyboardInterrupt`."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as error:
        if error.code != 128 + signal.SIGINT and not isinstance(error.__context__, KeyboardInterrupt):
            raise
        # Lightning ignores further interrupts while it shuts down, and does not always restore the handler.
        signal.signal(signal.SIGINT, handler)
        raise KeyboardInterrupt from None
