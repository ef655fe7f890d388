"""The per-frame flows that align a teacher's frames with the avatar's renders."""

import torch
import torch.nn.functional as F

from splatwear.vton.flow_rectifier import FlowRectifier, FlowRectifierConfig, warp_frame
from tests.fixtures.tensors import create_noise

IMAGE_SHAPE = (128, 96)
CROP_BOX = (8, 8, 80, 112)  # Left, top, width and height, in pixels.


def test_flow_starts_as_identity_and_recovers_shift_without_changing_other_frames():
    image = F.interpolate(create_noise(1, 4, 16, 12), IMAGE_SHAPE, mode="bicubic")[0]
    expected_crop = image[:, 8:120, 8:88]
    rectifier = FlowRectifier(3, FlowRectifierConfig(cells=8, rate=0.003, reach=0.05))
    frame_index = torch.tensor(1)
    initial_flow = rectifier.compute_dense_flow(frame_index, IMAGE_SHAPE, CROP_BOX)
    assert torch.allclose(warp_frame(image, initial_flow, CROP_BOX), expected_crop, atol=1e-5)

    shift = torch.tensor([3.0, 0.0])[:, None, None]
    shifted_image = warp_frame(image, shift.expand(2, *IMAGE_SHAPE), (0, 0, 96, 128))
    for _ in range(15):
        rectifier.align_frame(frame_index, shifted_image, expected_crop, torch.ones(1, 112, 80), CROP_BOX)
    fitted_flow = rectifier.compute_dense_flow(frame_index, IMAGE_SHAPE, CROP_BOX)
    assert (fitted_flow + shift).abs().mean() < 0.2
    assert not rectifier.state[[0, 2]].any()
