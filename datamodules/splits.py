"""Find the identities in a dataset, split them into training and held-out sets, and pair them for swaps."""

import csv
import itertools
import unicodedata
from pathlib import Path

from splatwear.formats.thuman import find_thuman_fit
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.sources import INPUT_SUFFIXES, find_inputs
from splatwear.reconstruction.subjects import FileSubject, Subject
from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import check_file_exists, read_text

Identity = tuple[Subject, ...]  # One person, with a subject for each outfit.

_HELD_OUT_FRACTION = 0.25


def find_identities(directory: Path, detail: Detail) -> dict[str, Identity]:
    """Return the people in `directory` by name, ordered by content hash so that renaming files changes no split.

    Args:
        directory: Each scan or avatar in it is one person, and so is each subdirectory of outfits. Inputs with
            identical content count once.
        detail: How finely scans are converted into avatars.
    """
    if not directory.is_dir():
        raise SplatwearError(f"{directory} is not a directory. Pass the directory that contains the scans or avatars.")
    subjects_by_name: dict[str, list[FileSubject]] = {}
    first_path_by_origin: dict[str, Path] = {}
    for path in find_inputs(directory):
        subject = FileSubject(path, detail)
        parts = path.relative_to(directory).parts
        # THuman2.0 keeps all of its people in one subdirectory, as scans/0001/0001.obj.
        is_separate_person = len(parts) == 1 or (
            len(parts) > 2 and path.stem == path.parent.name and find_thuman_fit(path) is not None
        )
        if first_path_by_origin.setdefault(subject.origin, path) == path:
            subjects_by_name.setdefault(path.stem if is_separate_person else parts[0], []).append(subject)
    identity_by_name = {
        name: tuple(sorted(subjects, key=lambda subject: subject.origin)) for name, subjects in subjects_by_name.items()
    }
    return dict(sorted(identity_by_name.items(), key=lambda item: item[1][0].origin))


def split_by_file(split_file: Path, identity_by_name: dict[str, Identity]) -> tuple[list[Identity], list[Identity]]:
    """Return the training identities and the held-out identities, at least two of each.

    Args:
        split_file: A text or CSV file without a header, whose first column contains the names to hold out. Names match
            regardless of case, Unicode normalization and a number's leading zeros.
        identity_by_name: All identities, as `find_identities` returns them.
    """
    check_file_exists(split_file)
    rows = csv.reader(read_text(split_file).splitlines())
    # Maps each normalized name to its spelling in the file.
    listed_names = {_normalize_name(row[0]): row[0].strip() for row in rows if row and row[0].strip()}
    known_names = set(map(_normalize_name, identity_by_name))
    if unknown_names := sorted(listed_names[name] for name in listed_names.keys() - known_names):
        raise SplatwearError(
            f"{split_file} has {len(unknown_names)} names that match no person, such as {unknown_names[0]!r}. "
            "List one name per line, without a header."
        )
    training = [identity for name, identity in identity_by_name.items() if _normalize_name(name) not in listed_names]
    held_out = [identity for name, identity in identity_by_name.items() if _normalize_name(name) in listed_names]
    if min(len(training), len(held_out)) < 2:
        raise SplatwearError(
            f"{split_file} holds out {len(held_out)} of {len(identity_by_name)} people. "
            "List at least 2, and leave at least 2 for training."
        )
    return training, held_out


def split_held_out(identities: list[Identity]) -> tuple[list[Identity], list[Identity]]:
    """Return the training identities and the held-out identities, which are the first quarter of `identities`.

    Each set has at least two, because a swap needs two people.
    """
    if len(identities) < 4:
        raise SplatwearError(
            f"Training needs at least 4 people, 2 of them to hold out, but there are {len(identities)}. "
            f"Each {', '.join(INPUT_SUFFIXES)} file or subdirectory is one person."
        )
    held_out_count = max(2, round(_HELD_OUT_FRACTION * len(identities)))
    return identities[held_out_count:], identities[:held_out_count]


def create_pairs(identities: list[Identity], partner_count: int) -> list[tuple[Subject, Subject]]:
    """Pair each outfit of each of `identities` with an outfit of each of the next `partner_count` identities.

    The list wraps around at its end. No identity is paired with itself, and no unordered pair occurs twice.
    """
    pairs: dict[frozenset[Subject], tuple[Subject, Subject]] = {}
    for offset in range(1, min(partner_count + 1, len(identities))):
        for index, identity in enumerate(identities):
            partner_identity = identities[(index + offset) % len(identities)]
            for subject, partner in zip(identity, itertools.cycle(partner_identity)):
                pairs.setdefault(frozenset((subject, partner)), (subject, partner))
    return list(pairs.values())


def _normalize_name(name: str) -> str:
    # Spreadsheets drop the leading zeros of 0007, and macOS may decompose the accents in file names.
    name = unicodedata.normalize("NFC", name).strip().casefold()
    return str(int(name)) if name.isdecimal() else name
