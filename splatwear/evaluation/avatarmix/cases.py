"""Select the swaps to evaluate: synthetic pairs, seeded pairs of a directory's subjects, or the rows of a CSV file."""

import random
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NamedTuple

from splatwear.avatar.avatar import Avatar
from splatwear.datamodules.splits import find_identities, split_by_file, split_held_out
from splatwear.evaluation.avatarmix.synthetic_swaps import Role, SyntheticSwap
from splatwear.evaluation.case_csv import read_case_csv
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.avatar_builder import build_avatar_from_labelled_scan
from splatwear.reconstruction.sources import resolve_single_input
from splatwear.reconstruction.subjects import FileSubject, Subject, SyntheticSubject
from splatwear.utils.cache import compute_cache_key
from splatwear.utils.errors import SplatwearError
from splatwear.utils.source_hash import hash_source_code

# A multiple of the period of `SyntheticSwap.from_index` (15), so that every seed starts with the same body shapes.
MAX_PAIRS = 15_000


class Swap(NamedTuple):
    """The inputs of one swap. `ground_truth` is `user` in the outfit and pose of `model`, if that is known."""

    user: Subject
    model: Subject
    ground_truth: Subject | None = None


@dataclass(frozen=True)
class SyntheticSwapSubject(Subject):
    """The subject with the given `role` in `SyntheticSwap.from_index(index)`, converted to an avatar at `detail`."""

    index: int
    role: Role
    detail: Detail

    @property
    def name(self) -> str:
        user_description, _, model_description = SyntheticSwap.from_index(self.index).name.partition(" on ")
        description = {"user": user_description, "model": model_description, "answer": "exact"}[self.role]
        return f"built-in {self.role} {self.index} ({description})"

    @property
    def origin(self) -> str:
        return self.name

    @property
    def key(self) -> str:
        return compute_cache_key(SyntheticSubject(0, self.detail).key, hash_source_code(type(self)), astuple(self))

    def load_avatar(self) -> Avatar:
        """Generate the subject's scan, and build an avatar from it with its ground-truth body and labels."""
        return build_avatar_from_labelled_scan(SyntheticSwap.from_index(self.index).build_scan(self.role), self.detail)


def create_synthetic_swaps(count: int, seed: int, detail: Detail) -> list[Swap]:
    """Return swaps with ground truth, of synthetic subjects that are disjoint from the default training subjects.

    Args:
        count: The number of swaps, at most `MAX_PAIRS`.
        seed: Selects the subjects. Different seeds give disjoint swaps.
        detail: The settings with which subjects are converted to avatars.
    """
    indices = range(seed * MAX_PAIRS, seed * MAX_PAIRS + count)
    return [
        Swap(*(SyntheticSwapSubject(index, role, detail) for role in ("user", "model", "answer"))) for index in indices
    ]


def sample_swaps(
    directory: Path, split: Path | None, everyone: bool, count: int | None, seed: int, detail: Detail
) -> list[Swap]:
    """Sample distinct ordered pairs of the identities that training holds out.

    Each identity is the user once and the model once before any identity repeats in a role.

    Args:
        directory: A directory of scans or avatars.
        split: A file with the names of the held-out identities. Without it, training's default split is used.
        everyone: Sample from all identities, instead of only the held-out ones.
        count: The number of pairs. The default is one per identity.
        seed: Seeds the pairing, and the choice among an identity's scans.
        detail: The settings with which subjects are converted to avatars.
    """
    identity_by_name = find_identities(directory, detail)
    if everyone:
        identities = [*identity_by_name.values()]
    elif split is not None:
        identities = split_by_file(split, identity_by_name)[1]
    elif len(identity_by_name) < 4:
        raise SplatwearError(
            f"{directory} contains {len(identity_by_name)} subjects, too few to hold any out. Pass --everyone."
        )
    else:
        identities = split_held_out([*identity_by_name.values()])[1]
    identity_count = len(identities)
    if identity_count < 2:
        raise SplatwearError(
            f"A swap requires two subjects, but {directory} has {identity_count}. Add scans or avatars."
        )
    count = count or identity_count
    if count > (max_count := identity_count * (identity_count - 1)):
        raise SplatwearError(f"--pairs must be at most {max_count} for {identity_count} subjects, got {count}.")
    rng = random.Random(seed)
    rng.shuffle(identities)
    swaps = []
    for index in range(count):
        user_scans = identities[index % identity_count]
        model_scans = identities[(index + 1 + index // identity_count) % identity_count]
        swaps.append(Swap(rng.choice(user_scans), rng.choice(model_scans)))
    return swaps


def read_swaps(path: Path, detail: Detail) -> list[Swap]:
    """Read the CSV file `path`, with the columns `user`, `model` and optionally `truth`, as subjects at `detail`."""
    swaps = []
    for row in read_case_csv(path, ("user", "model"), ("truth",)):
        subjects = {role: FileSubject(resolve_single_input(row.resolve_path(role)), detail) for role in row.cells}
        swaps.append(Swap(subjects["user"], subjects["model"], subjects.get("truth")))
    return swaps
