"""Convert calibrated photos and their masks to undistorted pinhole views that are cropped to the person."""

from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.formats.calibrations import CalibratedImage, Lens
from splatwear.formats.images import read_exif_rotation, read_rgba, read_soft_mask
from splatwear.geometry.camera import Camera
from splatwear.geometry.views import View, resize_image
from splatwear.utils.errors import SplatwearError

_MARGIN_PIXELS = 12


def read_view(calibrated: CalibratedImage, longest_side: int) -> View:
    """Read a photo and its mask, remove lens distortion, and crop to the person.

    Args:
        calibrated: The camera and its files.
        longest_side: Maximum size of the person's bounding box in pixels, without the margin. Larger crops are
            downscaled.

    Returns:
        The crop with premultiplied alpha, and its pinhole camera.
    """
    rgba = _orient_to_camera(read_rgba(calibrated.photo).permute(2, 0, 1), calibrated, "photo") / 255
    if calibrated.mask is not None:
        mask = _orient_to_camera(read_soft_mask(calibrated.mask), calibrated, "mask")
        alpha = resize_image(mask, *rgba.shape[1:]) * rgba[3:]
    elif (alpha := rgba[3:]).min() == 1:
        raise SplatwearError(
            f"{calibrated.photo} has no alpha and no mask. Put a mask with the same name in a directory named masks."
        )
    _check_mask(alpha, str(calibrated.mask or calibrated.photo))
    # Remove JPEG ringing, which occurs on both sides of an edge.
    alpha = ((alpha - 0.03) / 0.94).clamp(0, 1)
    image = torch.cat([rgba[:3] * alpha, alpha])
    camera = calibrated.camera.resized(rgba.shape[2], rgba.shape[1])
    if calibrated.lens is not None:
        image = _undistort_image(image, camera, calibrated.lens, calibrated.camera)

    (top, left), (bottom, right) = (corner.tolist() for corner in (image[3] > 0.25).nonzero().aminmax(dim=0))
    downscale_factor = max(1.0, max(bottom - top, right - left) / longest_side)
    margin = round(_MARGIN_PIXELS * downscale_factor)
    top, left = max(top - margin, 0), max(left - margin, 0)
    image = image[:, top : bottom + margin, left : right + margin]
    height, width = (max(1, round(side / downscale_factor)) for side in image.shape[1:])
    camera = camera.cropped(left, top, image.shape[2], image.shape[1]).resized(width, height)
    image = resize_image(image, height, width)
    return View(camera, image[:3], image[3:], str(calibrated.photo))


def _orient_to_camera(image: Tensor, calibrated: CalibratedImage, field: Literal["photo", "mask"]) -> Tensor:
    """Rotate `image` by 90 degrees if the photo's EXIF orientation explains a mismatch with the camera's aspect ratio.

    Calibration tools ignore the EXIF orientation, but some tools that create masks or downscaled copies apply it.
    """
    camera = calibrated.camera

    def has_camera_aspect(width: int, height: int) -> bool:
        return abs(width * camera.height / (height * camera.width) - 1) < 0.01

    height, width = image.shape[1:]
    if has_camera_aspect(width, height):
        return image
    if (quarter_turns := read_exif_rotation(calibrated.photo)) % 2 and has_camera_aspect(height, width):
        stored_height, stored_width = read_rgba(calibrated.photo).shape[:2]
        return image.rot90(-quarter_turns if has_camera_aspect(stored_width, stored_height) else quarter_turns, (1, 2))
    raise SplatwearError(
        f"{getattr(calibrated, field)} is {width}x{height}, but its camera is {camera.width}x{camera.height}. "
        "Use the images that were calibrated, without cropping or rotating them."
    )


def _check_mask(alpha: Float[Tensor, "1 h w"], file_name: str) -> None:
    """Raise a `SplatwearError` if `alpha` cannot be the silhouette of a person."""
    border = torch.cat([alpha[0, [0, -1]].flatten(), alpha[0, :, [0, -1]].flatten()])
    problems = {
        "is empty": (alpha > 0.5).float().mean() < 1e-4,
        "covers everything": alpha.mean() > 0.98,
        "looks like a photo": ((alpha - 0.5).abs() < 0.35).sum() > 0.5 * (alpha > 0.15).sum(),
        "looks inverted": border.mean() > 0.8,
    }
    for problem, is_present in problems.items():
        if is_present:
            raise SplatwearError(
                f"The mask in {file_name} {problem}. It must be white on the person and black elsewhere."
            )


def _undistort_image(
    image: Float[Tensor, "c h w"], camera: Camera, lens: Lens, calibrated_camera: Camera
) -> Float[Tensor, "c h w"]:
    """Resample `image` for the pinhole `camera`. The parameters of `lens` refer to the size of `calibrated_camera`."""
    import pycolmap

    rows, columns = torch.meshgrid(torch.arange(camera.height), torch.arange(camera.width), indexing="ij")
    pixels = torch.stack([columns + 0.5, rows + 0.5, torch.ones(rows.shape)], 2).view(-1, 3)
    size = (calibrated_camera.width, calibrated_camera.height)
    model = pycolmap.Camera(model=lens.model, width=size[0], height=size[1], params=list(lens.parameters))
    distorted_pixels = model.img_from_cam((pixels @ camera.intrinsics.inverse().T).double().numpy())
    grid = torch.from_numpy(np.nan_to_num(2 * distorted_pixels / size - 1, nan=2)).float()
    return F.grid_sample(image[None], grid.view(1, *rows.shape, 2), align_corners=False)[0]
