"""A lenient YAML mode for jsonargparse, and one-line messages for errors in configs.

Importing this module registers the mode's loader and dumper under the name `PARSER_MODE`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jsonargparse
import yaml

from splatwear.utils.errors import SplatwearError

PARSER_MODE = "lenient_yaml"
_load_yaml = jsonargparse.get_loader("yaml")
# Lines of jsonargparse's errors that only describe how it tried the members of a union type.
_UNION_BOILERPLATE_PATTERN = re.compile(
    r"Does not validate|Subtypes:|Errors:|Problem with given class_path|Given value|.*NoneType'>$"
)


def _normalize_value(value: Any, keep_case: bool = False) -> Any:
    """Recursively convert whole floats such as 1e4 to integers, and lowercase keys unless `keep_case`.

    `dict_kwargs` is left unchanged. The arguments of an external class keep their case, since one may be named `T_max`.
    """
    if isinstance(value, dict):
        if not keep_case:
            value = {key.lower() if isinstance(key, str) else key: item for key, item in value.items()}
        keep_case = keep_case or _is_external_class(value.get("class_path"))
        return {key: item if key == "dict_kwargs" else _normalize_value(item, keep_case) for key, item in value.items()}
    if isinstance(value, list):
        return [_normalize_value(item, keep_case) for item in value]
    # Small values stay floats, because Lightning distinguishes 1.0 (all batches) from 1 (one batch).
    return int(value) if isinstance(value, float) and value.is_integer() and value >= 10 else value


def _is_external_class(class_path: Any) -> bool:
    return isinstance(class_path, str) and "." in class_path and not class_path.startswith(("splatwear.", "lightning."))


def _load_lenient_yaml(text: str, path: str = "") -> Any:
    """Parse `text`, which is the content of the config file `path`, or an option's value if `path` is empty.

    jsonargparse parses every value as YAML regardless of its type, which would make "shirt: red" a mapping. Here a
    one-line value is a list or a mapping only if it starts with a bracket or a brace, and is never a comment.
    """
    value = _load_yaml(text)
    first_character = text.lstrip()[:1]
    is_ambiguous = first_character == "#" or (isinstance(value, dict | list) and first_character not in "[{")
    if is_ambiguous and not path and "\n" not in text:
        return text
    # To save a config, jsonargparse dumps and reloads each class's arguments, without their `class_path`.
    return _normalize_value(value, keep_case=not path and "\n" in text)


class _ExponentQuotingDumper(yaml.SafeDumper):
    """Quote strings such as "1e-4". PyYAML would leave them unquoted, and the loader would then parse a float."""


_ExponentQuotingDumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+.0123456789")
)
jsonargparse.set_loader(PARSER_MODE, _load_lenient_yaml, (yaml.YAMLError,))
jsonargparse.set_dumper(
    PARSER_MODE,
    lambda settings: yaml.dump(settings, Dumper=_ExponentQuotingDumper, sort_keys=False, allow_unicode=True),
)


def has_settings(path: Path) -> bool:
    """Return whether the config file at `path` has any keys.

    Raises:
        SplatwearError: The file is neither empty nor a UTF-8 YAML mapping. jsonargparse would not name the file.
    """
    try:
        settings = _load_yaml(path.read_text("utf-8"))
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise SplatwearError(f"{path} is not YAML ({cause}). Indent with spaces, and save it as UTF-8.") from error
    if settings is not None and not isinstance(settings, dict):
        raise SplatwearError(f"{path} is not a config. It must contain keys such as model, data and trainer.")
    return bool(settings)


@contextmanager
def unwrap_constructor_errors() -> Iterator[None]:
    """Re-raise a constructor's `SplatwearError`, which jsonargparse wraps in a long `ValueError` about types."""
    try:
        yield
    except ValueError as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, SplatwearError):
            cause = cause.__cause__
        if cause is None:
            raise
        raise cause from None


def format_parser_error(error: Exception) -> str:
    """Return the message of jsonargparse's `error` as one line, without boilerplate or final punctuation."""
    lines = (line.strip(" -") for line in str(error).splitlines())
    message = " ".join(line for line in lines if not _UNION_BOILERPLATE_PATTERN.match(line))
    return re.sub(r'Parser key "(.*?)":', r"\1:", message).rstrip(".!")
