"""The try-on cases: synthetic subjects with ground truth, or the user's own people and garment photos."""

from pathlib import Path
from typing import Any, NamedTuple

from splatwear.avatar.serialization import is_avatar_file
from splatwear.datamodules.try_on import open_frame_source
from splatwear.evaluation.case_csv import read_case_csv
from splatwear.garments.garment import CATEGORIES, Category, Garment
from splatwear.garments.synthetic_photos import create_synthetic_garment
from splatwear.model_zoo.teachers.known import Known
from splatwear.people.outfit import random_outfit
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.sources import resolve_single_input
from splatwear.utils.cache import compute_cache_key, hash_file
from splatwear.utils.errors import SplatwearError, check_choice

MAX_CASES = 1000
_TRUE_VALUES = ("yes", "true", "1")
_FALSE_VALUES = ("no", "false", "0")


class TryOnCase(NamedTuple):
    """One person and one garment.

    Args:
        person: A file, or the seed of a synthetic subject, whose teacher is `Known`.
        avatar: A try-on that is already trained.
        worn: Whether the photo shows what the person wears, so that the person is the ground truth.
    """

    person: Path | int
    garment: Garment
    avatar: Path | None = None
    worn: bool = False

    def get_input_names(self) -> dict[str, str]:
        """Return the names of the person and the garment, for the results."""
        if isinstance(self.person, int):
            return {"person": f"built-in person {self.person}", "garment": f"built-in checks {self.person + 1}"}
        return {"person": self.person.absolute().name, "garment": self.garment.front.name}

    def compute_key(self) -> str:
        """Return a key that changes whenever an input does."""
        person = self.person if isinstance(self.person, int) else open_frame_source(self.person, Detail()).key
        return compute_cache_key(person, self.garment.key, self.avatar and hash_file(self.avatar), self.worn)

    def get_config_overrides(self) -> dict[str, Any]:
        """Return the settings that select a synthetic subject's teacher, by their command-line names."""
        if not isinstance(self.person, int):
            return {}
        return {
            "data.teacher": f"{Known.__module__}.{Known.__name__}",
            "data.teacher.outfit": self.person + 1,
            "data.teacher.seed": self.person,
        }


def create_synthetic_cases(count: int, seed: int) -> list[TryOnCase]:
    """Return `count` synthetic subjects, each with a checked top or dress. Each `seed` gives other subjects."""
    cases = []
    for person in range(seed * MAX_CASES, seed * MAX_CASES + count):
        outfit = Known(outfit=person + 1).create_outfit(random_outfit(person))
        category: Category = "dress" if outfit.bottom == "dress" else "upper"
        cases.append(TryOnCase(person, create_synthetic_garment(outfit, category)))
    return cases


def create_case(
    person: Path, garment: Path, category: Category, back: Path | None, avatar: Path | None, worn: bool
) -> TryOnCase:
    """Check the user's files and return their case. `avatar` may be a training run's directory."""
    if avatar is not None:
        avatar = avatar / "tryon.avatar" if avatar.is_dir() else avatar
        if not (avatar.is_file() and is_avatar_file(avatar)):
            raise SplatwearError(
                f"{avatar} is not an avatar. Pass one that tryon wrote, or a finished run's directory."
            )
    case = TryOnCase(resolve_single_input(person), Garment(garment, category, back), avatar, worn)
    # A separate instance, so that a long list's photos are checked now but are not all kept in memory.
    Garment(garment, category, back).photos  # noqa: B018
    return case


def read_cases(path: Path, default_category: Category) -> list[TryOnCase]:
    """Read the CSV file at `path`, whose columns are `create_case`'s arguments."""
    cases = []
    for row in read_case_csv(path, ("person", "garment"), ("category", "back", "avatar", "worn")):
        category: Any = row.cells.get("category", default_category).casefold()
        worn = row.cells.get("worn", "no").casefold()
        check_choice(f"In {path}, line {row.line}, category", category, CATEGORIES)
        check_choice(f"In {path}, line {row.line}, worn", worn, _TRUE_VALUES + _FALSE_VALUES)
        back, avatar = (row.resolve_path(column) if column in row.cells else None for column in ("back", "avatar"))
        person, garment = row.resolve_path("person"), row.resolve_path("garment")
        cases.append(create_case(person, garment, category, back, avatar, worn in _TRUE_VALUES))
    return cases
