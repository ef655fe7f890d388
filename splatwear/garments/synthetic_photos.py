"""Rendered product photos of synthetic outfits."""

from dataclasses import replace

from jaxtyping import Float
from torch import Tensor

from splatwear.formats.images import encode_png
from splatwear.garments.garment import Category, Garment
from splatwear.garments.garment_masks import get_garment_part
from splatwear.geometry.camera import Camera
from splatwear.people.dressing import dress
from splatwear.people.outfit import Outfit
from splatwear.people.person import random_person
from splatwear.people.poses import random_pose
from splatwear.rendering.meshes import MeshRenderer
from splatwear.utils.cache import compute_cache_key, get_or_build_cached
from splatwear.utils.source_hash import hash_source_code


def render_garment_photo(outfit: Outfit, category: Category, yaw: float = 0.0) -> Float[Tensor, "3 h w"]:
    """Render the `category` garment of `outfit` on an invisible body against white, from `yaw` degrees, at 768x1024."""
    pose = random_pose(0)
    pose[[3, 9]] = 0  # spine1 and spine3.
    labeled_scan = dress(replace(random_person(0), hair_style="bald"), outfit, pose)
    scan = labeled_scan.scan.select_subset(labeled_scan.face_parts == get_garment_part(category))
    box_min, box_max = scan.mesh.vertices.aminmax(dim=0)
    width, height, _ = box_max - box_min
    span = 1.15 * float(max(height, 4 / 3 * width))
    camera = Camera.orbit((box_min + box_max) / 2, 6.0, yaw, 0, 1024, span).cropped(128, 0, 768, 1024)
    return MeshRenderer(scan).render(camera, (1.0, 1.0, 1.0)).rgb


def create_synthetic_garment(outfit: Outfit, category: Category) -> Garment:
    """Return the `category` garment of `outfit`, with a front photo that is rendered into the cache on first use."""
    key = compute_cache_key(hash_source_code(create_synthetic_garment), repr(outfit), category)
    path = get_or_build_cached(
        f"garments/{key}.png", lambda path: path.write_bytes(encode_png(render_garment_photo(outfit, category)))
    )
    return Garment(path, category)
