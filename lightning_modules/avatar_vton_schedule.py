"""AvatarVTON's learning rate schedule."""

from dataclasses import dataclass

from lightning import Trainer

from splatwear.lightning_modules.training_length import compute_cosine_decay

# Factors on the configured learning rates.
_SETTLING_FACTOR = 2.5
_SETTLED_FACTOR = 0.25
_EXACT_START_FACTOR = 0.05
_FINAL_FACTOR = 0.05
_RAMP_STEPS = 10


@dataclass(frozen=True)
class LearningRateSchedule:
    """An optional settling phase, then a cosine decay. Each parameter group ramps up when it starts to train.

    Args:
        settling_steps: The initial steps in which only the per-Gaussian parameters and the flows are optimized.
        starts_exact: Whether the target starts as the teacher's own 3D garment and is trained alone.
    """

    trainer: Trainer
    settling_steps: int
    starts_exact: bool

    def compute_factor(self, step: int, trains_while_settling: bool) -> float:
        """Return the factor on a parameter group's learning rate at `step`."""
        # Large steps add only noise to a target that has converged or that starts exact.
        peak = _EXACT_START_FACTOR if self.starts_exact else _SETTLED_FACTOR if self.settling_steps else 1.0
        decay = compute_cosine_decay(self.trainer, step, self.settling_steps)
        if step < self.settling_steps:
            factor = _SETTLING_FACTOR + (peak - _SETTLING_FACTOR) * step / self.settling_steps
        else:
            factor = peak * (_FINAL_FACTOR + (1 - _FINAL_FACTOR) * decay)
        first_step = 0 if trains_while_settling else self.settling_steps
        return factor * min(1, max(0, step + 1 - first_step) / _RAMP_STEPS)
