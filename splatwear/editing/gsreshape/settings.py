"""Settings of the GSReshape solver."""

from dataclasses import dataclass
from typing import Literal

from splatwear.utils.errors import check_choice, check_range


@dataclass(frozen=True)
class Reshaping:
    """Solver settings. The defaults preserve how loosely the clothes fit. `PAPER` has the paper's values.

    Args:
        start: The initialization. `body` starts from the offsets between the two bodies. `skeleton` is the paper's:
            the clothes start undeformed, around a body that is collapsed onto its bones and then inflated.
        keep_ease: Whether cloth keeps its distance from the body. Otherwise it is pulled in until it touches.
        voxel: Voxel size of the clothed mesh's signed distance field, in meters.
        edge: Edge length of the simplified mesh, in meters.
        fit: Weight of the fit energy, relative to the surface energy.
        fit_subdivisions: How many times each face is split into four to sample the fit energy. 2 gives 15 samples.
        barrier: Stiffness of the contact barrier.
        steps: Maximum number of Gauss-Newton steps in each phase.
    """

    start: Literal["body", "skeleton"] = "body"
    keep_ease: bool = True
    voxel: float = 0.008
    edge: float = 0.025
    fit: float = 1000.0
    fit_subdivisions: int = 0
    barrier: float = 1e6
    steps: int = 200

    def __post_init__(self) -> None:
        check_choice("start", self.start, ("body", "skeleton"))
        check_range("voxel", self.voxel, 0.003, 0.02)
        check_range("edge", self.edge, 0.005, 0.06)
        check_range("fit", self.fit, 1e-3, 1e6)
        check_range("fit_subdivisions", self.fit_subdivisions, 0, 3)
        check_range("barrier", self.barrier, 1, 1e12)
        check_range("steps", self.steps, 1, 100_000)


DEFAULT = Reshaping()
PAPER = Reshaping("skeleton", False, voxel=0.005, edge=0.01, fit=5.0, fit_subdivisions=2, barrier=1e8, steps=5000)
