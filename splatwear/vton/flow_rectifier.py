"""The Reciprocal Flow Rectifier (AvatarVTON, Sec. III-C)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from splatwear.vton.frames import Box

_ADAM_BETA1 = 0.5
_ADAM_BETA2 = 0.9
_ADAM_EPSILON = 1e-3


@dataclass(frozen=True)
class FlowRectifierConfig:
    """Settings for optimizing the per-frame flow fields.

    Args:
        cells: Number of flow grid cells along a frame's height.
        rate: Adam's learning rate, as a fraction of the frame's height.
        inner_steps: Adam steps against the render each time a frame is sampled, which happens only tens of times.
        smoothness: Weight of the squared differences between neighboring cells, in pixels.
        reach: Flow beyond this fraction of the frame's height is penalized strongly, so that it cannot erase the
            pattern that it should align.
        start: Fraction of training before the flows are optimized, during which the target learns a coarse texture.
    """

    cells: int = 128
    rate: float = 0.0004
    inner_steps: int = 3
    smoothness: float = 0.002
    reach: float = 0.024
    start: float = 0.05


class FlowRectifier(nn.Module):
    """A coarse flow field for each frame, initially zero, with its own Adam state.

    A flow is updated only when its frame is trained on. The buffers are not part of the state dict. No method copies
    host data to a GPU or synchronizes with it, so frame indices are tensors on the module's device.

    Args:
        frame_count: Number of training frames, which have an aspect ratio of 3:4.
        settings: Grid size and optimization settings.
    """

    state: Float[Tensor, "frames 3 2 rows columns"]  # The flow as a fraction of the height, and its two Adam moments.
    steps: Float[Tensor, " frames"]  # Each flow's Adam step count.

    def __init__(self, frame_count: int, settings: FlowRectifierConfig) -> None:
        super().__init__()
        self.settings = settings
        # A cubic B-spline needs three more control points than cells.
        grid_size = settings.cells + 3, -(-settings.cells * 3 // 4) + 3
        self.register_buffer("state", torch.zeros(frame_count, 3, 2, *grid_size), persistent=False)
        self.register_buffer("steps", torch.zeros(frame_count), persistent=False)

    def get_state(self, index: Int[Tensor, ""]) -> tuple[Float[Tensor, "3 2 rows columns"], Float[Tensor, ""]]:
        """Return a copy of the state and step count of frame `index`."""
        # Indexing with a scalar tensor would synchronize with the GPU.
        return self.state[index[None]][0], self.steps[index[None]][0]

    def set_state(
        self, index: Int[Tensor, ""], state: Float[Tensor, "3 2 rows columns"], step_count: Float[Tensor, ""]
    ) -> None:
        """Overwrite the `state` and `step_count` of frame `index`."""
        self.state.index_copy_(0, index[None], state[None])
        self.steps.index_copy_(0, index[None], step_count[None])

    def compute_dense_flow(self, index: Int[Tensor, ""], size: tuple[int, int], box: Box) -> Float[Tensor, "2 h w"]:
        """Return the (x, y) offset in pixels from each pixel of a box to its content's position in a frame.

        Args:
            index: Index of the frame.
            size: The frame's height and width in pixels.
            box: The part of the frame to evaluate.
        """
        row_basis, column_basis = self._compute_spline_bases(size, box)
        return row_basis @ self.get_state(index)[0][0] @ column_basis.T * size[0]

    def align_frame(
        self,
        index: Int[Tensor, ""],
        image: Float[Tensor, "c h w"],
        render: Float[Tensor, "c height width"],
        region: Float[Tensor, "1 height width"],
        box: Box,
    ) -> None:
        """Take `inner_steps` Adam steps on one frame's flow, so that the warped frame matches a render more closely.

        Args:
            index: Index of the frame.
            image: The full frame.
            render: The model's render of `box`.
            region: Loss weight of each pixel of `box`.
            box: The part of the frame that is compared.
        """
        settings, height = self.settings, image.shape[1]
        row_basis, column_basis = self._compute_spline_bases((height, image.shape[2]), box)
        (flow, first_moment, second_moment), step_count = self.get_state(index)
        for _ in range(settings.inner_steps):
            step_count = step_count + 1
            pixel_flow = (flow * height).requires_grad_()
            with torch.enable_grad(), torch.autocast(image.device.type, enabled=False):
                errors = warp_frame(image, row_basis @ pixel_flow @ column_basis.T, box) - render
                photometric = ((errors.square() + 0.01).sqrt() * region).sum() / (height / settings.cells) ** 2
                smoothness = settings.smoothness * sum(pixel_flow.diff(dim=axis).square().sum() for axis in (1, 2))
                magnitude = 1e-4 * pixel_flow.square().sum()
                excess = (pixel_flow.abs() - settings.reach * height).relu().square().sum()
                (gradient,) = torch.autograd.grad(photometric + smoothness + magnitude + excess, pixel_flow)
            first_moment = first_moment.lerp(gradient, 1 - _ADAM_BETA1)
            second_moment = second_moment.lerp(gradient.square(), 1 - _ADAM_BETA2)
            denominator = (second_moment / (1 - _ADAM_BETA2**step_count)).sqrt() + _ADAM_EPSILON
            flow = flow - settings.rate * first_moment / (1 - _ADAM_BETA1**step_count) / denominator
        self.set_state(index, torch.stack([flow, first_moment, second_moment]), step_count)

    def _compute_spline_bases(self, size: tuple[int, int], box: Box) -> list[Float[Tensor, "pixels cells"]]:
        """Return cubic B-spline bases for the rows and columns of `box`. They make any control grid a smooth flow."""
        left, top, width, height = box
        device = self.state.device
        bases = []
        for start, length, control_count in zip((top, left), (height, width), self.state.shape[3:], strict=True):
            positions = (torch.arange(start, start + length, device=device) + 0.5) * self.settings.cells / size[0] + 1
            distances = (positions[:, None] - torch.arange(control_count, device=device)).abs()
            bases.append(((2 - distances).relu() ** 3 - 4 * (1 - distances).relu() ** 3) / 6)
        return bases


def warp_frame(
    image: Float[Tensor, "c h w"], flow: Float[Tensor, "2 height width"], box: Box
) -> Float[Tensor, "c height width"]:
    """Sample `image` at the pixels of `box`, displaced by the (x, y) `flow` in pixels (AvatarVTON, Eq. 3).

    Sampling is bicubic, because the blur of bilinear sampling would bias the flow toward half-pixel shifts.
    """
    left, top, width, height = box
    x = (flow[0] + torch.arange(left, left + width, device=flow.device) + 0.5) / image.shape[2]
    y = (flow[1] + torch.arange(top, top + height, device=flow.device)[:, None] + 0.5) / image.shape[1]
    return F.grid_sample(image[None], 2 * torch.stack([x, y], 2)[None] - 1, "bicubic", "border", False)[0]
