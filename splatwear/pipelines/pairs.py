"""Write double-swap shards ahead of training: `splatwear pairs`."""

import shutil
from contextlib import ExitStack
from pathlib import Path

from splatwear.datamodules.double_swap import PAPER_SAMPLE_COUNT, DoubleSwapData
from splatwear.datamodules.shards.reader import INCOMPLETE_MARKER
from splatwear.model_zoo.adapter import PAPER_SIZES, Variant
from splatwear.utils.device import set_local_cuda_device
from splatwear.utils.distributed import get_process_rank
from splatwear.utils.errors import SplatwearError, check_choice
from splatwear.utils.files import write_atomically


def write_pairs(
    people: Path | str,
    out: Path | str,
    size: int | None = None,
    views: int = 72,
    partners: int = 1,
    overwrite: bool = False,
    variant: Variant = "seamfix",
    split: Path | str | None = None,
    samples: int = PAPER_SAMPLE_COUNT,
) -> list[Path]:
    """Write the shards `train-*.tar` and `val-*.tar` that `--data.shards` reads, and return their paths.

    Each avatar and each swap is cached as soon as it is complete, so an interrupted run resumes. Under torchrun or srun
    the swaps are distributed over the ranks, and rank 0 writes `out`.

    Args:
        people: A directory of scans or avatars.
        out: The output directory. Files in it other than shards are not touched.
        size: Image height in pixels. The default is the paper's for `variant`.
        views: Images per swap.
        partners: Swap partners per subject.
        overwrite: Replace the shards that `out` already contains.
        variant: `seamfix` for portraits, or `fullbodyfix` for full-body images.
        split: A file with the names of the subjects to hold out, one per line.
        samples: Maximum number of training images, rounded up to whole swaps.
    """
    check_choice("variant", variant, PAPER_SIZES)
    set_local_cuda_device()
    out = Path(out)
    if out.exists() and not out.is_dir():
        raise SplatwearError(f"{out} is a file. Pass a directory to --out.")
    existing_shards = [path for split_name in ("train", "val") for path in out.glob(f"{split_name}-*.tar")]
    is_writer = get_process_rank().global_rank == 0
    incomplete_marker = out / INCOMPLETE_MARKER
    if is_writer and existing_shards and not overwrite and not incomplete_marker.exists():
        raise SplatwearError(f"{out} already contains shards. Choose another directory or pass --overwrite.")
    paper_width, paper_height = PAPER_SIZES[variant]
    size = paper_height if size is None else size
    width = None if variant == "seamfix" else 8 * round(size * paper_width / paper_height / 8)
    data = DoubleSwapData(
        people=Path(people),
        split=None if split is None else Path(split),
        size=size,
        width=width,
        views=views,
        partners=partners,
        samples=samples,
    )
    source_by_shard = {
        out / f"{split_name}-{index:06}.tar": source
        for split_name, sources in data.build_splits()._asdict().items()
        for index, source in enumerate(sources)
    }
    if not is_writer:
        return list(source_by_shard)
    # All copies finish before any is renamed, so that a full disk cannot leave old and new shards mixed.
    with ExitStack() as pending_renames:
        for path, source in source_by_shard.items():
            shutil.copyfile(source, pending_renames.enter_context(write_atomically(path, sole_writer=True)))
        incomplete_marker.touch()
    for path in set(existing_shards) - set(source_by_shard):
        path.unlink()
    incomplete_marker.unlink()
    return list(source_by_shard)
