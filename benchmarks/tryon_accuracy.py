"""Score AvatarVTON and its ablations on synthetic subjects: python -m benchmarks.tryon_accuracy [--seeds N]"""

import argparse
from functools import partial

from benchmarks.synthetic_tryon import measure_removed_warp, score_frames
from splatwear.avatar.animation import Animator
from splatwear.datamodules.shards.frame_codec import read_frames
from splatwear.garments.template import GarmentTemplate
from splatwear.vton.frame_sources import render_posed_avatar
from tests.fixtures.tryon import create_initialized_run, create_synthetic_tryon_config

_ABLATIONS = ("no-nld", "no-rfr", "no-adversarial")


def measure_accuracy(seed: int, ablation: str | None, step_count: int | None) -> dict[str, float]:
    """Train both branches together, as `fit` does, and return the scores on the validation frames.

    Args:
        seed: Selects the subject, the garment, the teacher's errors and the initial weights.
        ablation: The stem of a file in `configs/ablations`, or None for the full model, which is also scored baked.
        step_count: The number of training steps, or None for the cpu profile's.
    """
    overrides = {"trainer.max_steps": step_count} if step_count else {}
    run = create_initialized_run(create_synthetic_tryon_config(seed, ablation, overrides))
    run.execute()
    module, data = run.model.eval(), run.datamodule
    frames = list(read_frames(data.build_splits().val))
    psnr, lpips = score_frames(module, frames, (module.psnr, module.lpips))
    scores = {"psnr": psnr, "lpips": lpips}
    if module.flows:
        scores["warp_removed"] = measure_removed_warp(module, data)
    if ablation is None:
        # `baked_psnr` bakes all of the trained Gaussians, so that baking is the only difference from `psnr`.
        full_template = GarmentTemplate.from_avatar(module.inputs.templates["target"].avatar)
        baked = module.model.bake_avatar(full_template, None, module.inputs.body)
        for name, avatar in {"baked_psnr": baked, "avatar_psnr": module.bake_avatar()}.items():
            (scores[name],) = score_frames(partial(render_posed_avatar, Animator(avatar)), frames, [module.psnr])
    return scores


def main() -> None:
    """Print the scores of the full model and the baseline for each seed, and of the other ablations for seed 0."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="number of subjects (default: %(default)s)")
    parser.add_argument("--steps", type=int, help="training steps per run (default: from the cpu profile)")
    options = parser.parse_args()
    cases = [(seed, ablation) for seed in range(options.seeds) for ablation in (None, "baseline")]
    for seed, ablation in [*cases, *((0, ablation) for ablation in _ABLATIONS)]:
        scores = measure_accuracy(seed, ablation, options.steps)
        summary = ", ".join(f"{name} {value:.4f}" for name, value in scores.items())
        print(f"seed {seed} {ablation or 'full'}: {summary}", flush=True)


if __name__ == "__main__":
    main()
