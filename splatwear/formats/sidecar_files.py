"""Locate the files that a scan references, such as textures, buffers and material libraries."""

from pathlib import Path, PureWindowsPath

from splatwear.utils.errors import SplatwearError


def find_sidecar_file(referencing_file: Path, name: str) -> Path:
    """Resolve the reference `name` relative to the directory of `referencing_file`.

    Exporters write backslashes, absolute paths of their own machine, and names in the wrong case. Leading directories
    are therefore dropped one at a time, and each path component falls back to a case-insensitive match.
    """
    reference = PureWindowsPath(name)
    parts = reference.parts[bool(reference.anchor) :]
    for start in range(len(parts)):
        candidate = referencing_file.parent
        for part in parts[start:]:
            matches = (path for path in sorted(candidate.glob("*")) if path.name.lower() == part.lower())
            candidate = candidate / part if (candidate / part).exists() else next(matches, candidate / part)
        if candidate.is_file():
            return candidate
    raise SplatwearError(f"{referencing_file} references {name}, which is missing. Put it in the same directory.")
