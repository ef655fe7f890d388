"""The datamodule of SeamFix and FullbodyFix, which trains on double-swap pairs (AvatarMix, Fig. 3)."""

import math
from functools import cached_property, partial
from pathlib import Path

from splatwear.datamodules.pair_cache import get_double_swap_shard
from splatwear.datamodules.refiner_base import RefinerDataBase
from splatwear.datamodules.shards.reader import Splits, find_shards
from splatwear.datamodules.splits import Identity, create_pairs, find_identities, split_by_file, split_held_out
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.subjects import Subject, SyntheticSubject
from splatwear.utils.errors import SplatwearError, check_range

PAPER_SAMPLE_COUNT = 19_000
_HELD_OUT_SAMPLE_RATIO = 0.1  # Relative to `samples`.


class DoubleSwapData(RefinerDataBase):
    """Renders of people whose heads were swapped and swapped back, paired with renders of the originals.

    Args:
        people: A directory of scans or avatars. Each file is one person, and so is each subdirectory of outfits.
        split: A file with the names of the `people` to hold out, one per line. By default, a quarter are held out.
        shards: A directory that `splatwear pairs` wrote, or a brace pattern of its files' URLs. It replaces `people`.
        size: Image height in pixels.
        width: Width in pixels of full-body images, for FullbodyFix. By default, images are SeamFix's square portraits.
        views: Images of each double-swapped avatar.
        partners: Swap partners per person.
        samples: Maximum number of training images, rounded up to whole swaps. The held-out limit is a tenth of it.
        built_in_people: Number of synthetic subjects, which are used without `people` or with `also_built_in`.
        also_built_in: Use synthetic subjects in addition to `people`.
        detail: How finely scans are converted into avatars.
        crop: Side in pixels of the random square crops to train on. By default, training uses whole images.
        clean_share: Fraction of training pairs whose input is the target, which teaches the refiner to preserve
            artifact-free renders.
        batch_size: Pairs per step on each device.
        num_workers: Threads that read and decode pairs.
    """

    def __init__(
        self,
        people: Path | None = None,
        split: Path | None = None,
        shards: str | None = None,
        size: int = 512,
        width: int | None = None,
        views: int = 72,
        partners: int = 1,
        samples: int = PAPER_SAMPLE_COUNT,
        built_in_people: int = 64,
        also_built_in: bool = False,
        detail: Detail = Detail(),  # noqa: B008 (it is frozen)
        crop: int | None = None,
        clean_share: float = 0.0,
        batch_size: int = 1,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, num_workers, crop, clean_share)
        if people is not None and shards is not None:
            raise SplatwearError("Pass --data.people or --data.shards, not both.")
        if split is not None and people is None:
            raise SplatwearError("--data.split names people in a directory. Pass --data.people too.")
        for name, pixel_count in {"size": size, "width": width, "crop": crop}.items():
            check_range(name, size if pixel_count is None else pixel_count, 32, 2048)
        check_range("views", views, 1, 720)
        check_range("partners", partners, 1, 1000)
        check_range("samples", samples, 1, 10**8)
        check_range("clean_share", clean_share, 0, 1)
        self.people = people
        self.split = split
        self.shards = shards
        self.size = size
        self.width = width
        self.views = views
        self.partners = partners
        self.samples = samples
        self.built_in_people = built_in_people if people is None or also_built_in else 0
        self.detail = detail
        self.uses_rotation = width is None

    @property
    def is_synthetic(self) -> bool:
        """True if neither `people` nor `shards` is set."""
        return self.people is None and self.shards is None

    @cached_property
    def identities(self) -> tuple[list[Identity], list[Identity]]:
        """The training identities and the held-out identities. `people` and synthetic subjects are split separately."""
        source_splits = []
        if self.people is not None:
            identity_by_name = find_identities(Path(self.people).expanduser(), self.detail)
            if self.split:
                source_splits.append(split_by_file(Path(self.split).expanduser(), identity_by_name))
            else:
                source_splits.append(split_held_out(list(identity_by_name.values())))
        if self.built_in_people or not source_splits:
            synthetic: list[Identity] = [(SyntheticSubject(seed, self.detail),) for seed in range(self.built_in_people)]
            source_splits.append(split_held_out(synthetic))
        training = [identity for identities, _ in source_splits for identity in identities]
        held_out = [identity for _, identities in source_splits for identity in identities]
        return training, held_out

    def list_held_out_pairs(self) -> list[tuple[Subject, Subject]]:
        """Return pairs of held-out subjects for sample images. `shards` contain no avatars, so theirs are synthetic."""
        return create_pairs(self.identities[1], 1)

    def build_splits(self) -> Splits:
        """Return the `shards` if they are set, and otherwise one cached shard for each swap."""
        if self.shards is not None:
            return find_shards(self.shards)
        training_identities, held_out_identities = self.identities
        training_swaps = self._select_swaps(training_identities, self.samples)
        held_out_swaps = self._select_swaps(held_out_identities, _HELD_OUT_SAMPLE_RATIO * self.samples)
        jobs = [
            partial(get_double_swap_shard, first, second, self.size, self.width, self.views)
            for first, second in training_swaps + held_out_swaps
        ]
        paths = [str(path) for path in self.run_build_jobs(jobs, "Double swaps")]
        return Splits(paths[: len(training_swaps)], paths[len(training_swaps) :])

    def _select_swaps(self, identities: list[Identity], sample_count: float) -> list[tuple[Subject, Subject]]:
        """Select enough swaps for `sample_count` images, evenly spaced to include as many people as possible."""
        swaps = create_pairs(identities, self.partners)
        swap_count = min(len(swaps), math.ceil(sample_count / (2 * self.views)))
        return [swaps[index * len(swaps) // swap_count] for index in range(swap_count)]
