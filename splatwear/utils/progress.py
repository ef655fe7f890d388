"""Loggers and progress bars. Both write to standard error, so that standard output stays parseable."""

import logging
from collections.abc import Iterator, Sequence

import rich.progress
from rich.console import Console

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _DefaultHandler(logging.Handler):
    """Print messages above any progress bar, unless the application has configured the root logger."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().hasHandlers():
            prefix = "Warning: " if record.levelno == logging.WARNING else ""
            _console.print(prefix + self.format(record))


_package_logger = logging.getLogger("splatwear")
_package_logger.addHandler(_DefaultHandler())
if _package_logger.level == logging.NOTSET:
    _package_logger.setLevel(logging.INFO)


def get_logger(name: str) -> logging.Logger:
    """Return the logger of the module `name`. Importing this function installs the package's default handler."""
    return logging.getLogger(name)


def track_progress[T](items: Sequence[T], description: str) -> Iterator[T]:
    """Iterate over `items` under a progress bar, which is shown only on a terminal and at level INFO or below."""
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    is_shown = _console.is_terminal and _package_logger.isEnabledFor(logging.INFO)
    with rich.progress.Progress(*columns, console=_console, transient=True, disable=not is_shown) as bar:
        yield from bar.track(items, description=description)
