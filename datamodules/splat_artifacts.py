"""The datamodule that pre-trains the `compact` backbone on renders with generic splat artifacts."""

from functools import partial

from splatwear.datamodules.pair_cache import get_artifact_shard
from splatwear.datamodules.refiner_base import RefinerDataBase
from splatwear.datamodules.shards.reader import Splits
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.subjects import SyntheticSubject
from splatwear.utils.errors import check_range

# Far from the seeds that SeamFix trains and validates on, so that pre-training includes none of those subjects.
_FIRST_SUBJECT_SEED = 1_000_000
_AVATAR_DETAIL = Detail(spacing=0.006, steps=10)


class SplatArtifactData(RefinerDataBase):
    """Close-ups of synthetic subjects, with and without artifacts. One subject in twelve is held out, at least one.

    Args:
        built_in_people: Number of synthetic subjects.
        size: Image width and height in pixels.
        views: Images per subject, each with different artifacts.
        crop: Side in pixels of the random square crops to train on. Many small crops train far better than a few
            whole images.
        batch_size: Pairs per step on each device.
        num_workers: Threads that read and decode pairs.
    """

    def __init__(
        self,
        built_in_people: int = 24,
        size: int = 128,
        views: int = 160,
        crop: int = 64,
        batch_size: int = 8,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, num_workers, crop)
        check_range("built_in_people", built_in_people, 2, 100_000)
        check_range("size", size, 32, 2048)
        check_range("crop", crop, 32, 2048)
        check_range("views", views, 1, 10_000)
        self.built_in_people = built_in_people
        self.size = size
        self.views = views

    @property
    def is_synthetic(self) -> bool:
        """Always True."""
        return True

    def build_splits(self) -> Splits:
        """Return one cached shard for each subject."""
        seeds = range(_FIRST_SUBJECT_SEED, _FIRST_SUBJECT_SEED + self.built_in_people)
        subjects = [SyntheticSubject(seed, _AVATAR_DETAIL) for seed in seeds]
        jobs = [partial(get_artifact_shard, subject, self.size, self.views) for subject in subjects]
        paths = [str(path) for path in self.run_build_jobs(jobs, "Splat artifacts")]
        held_out_count = max(1, len(paths) // 12)
        return Splits(paths[held_out_count:], paths[:held_out_count])
