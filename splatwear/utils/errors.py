"""The exception for errors that the user can fix, and validation helpers that raise it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager


class SplatwearError(Exception):
    """An error in the input or the installation. The message states the cause and the fix, in one line."""


def check_range(name: str, value: float, low: float, high: float) -> None:
    """Raise `SplatwearError` unless the `value` of the parameter `name` is in [`low`, `high`]. NaN is rejected."""
    if not low <= value <= high:
        raise SplatwearError(f"{name} must be in [{low}, {high}], got {value}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise `SplatwearError` unless the `value` of the parameter `name` is one of `choices`."""
    if value not in choices:
        raise SplatwearError(f"{name} must be one of {', '.join(choices)}, got {value!r}.")


@contextmanager
def wrap_read_errors(source: object) -> Iterator[None]:
    """Convert any exception in the block, except `MemoryError`, to a `SplatwearError` that names the file `source`.

    Parsers raise many unrelated exception types for a corrupt file, so no narrower type can be caught.
    """
    try:
        yield
    except SplatwearError, MemoryError:
        raise
    except Exception as error:
        cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise SplatwearError(f"{source} cannot be read ({cause}). Export it again.") from error


def check_format_version(source: object, version: object, max_version: int) -> None:
    """Raise `SplatwearError` unless the `version` read from the file `source` is an integer in [1, `max_version`]."""
    if type(version) is not int or version < 1:
        raise SplatwearError(f"{source} has no valid format version. Write it again.")
    if version > max_version:
        raise SplatwearError(
            f"{source} has format version {version}, but this Splatwear reads up to {max_version}. Upgrade Splatwear."
        )
