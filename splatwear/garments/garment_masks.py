"""Masks of the body vertices and Gaussians that a new garment replaces."""

import torch
from jaxtyping import Bool
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import BODY_SKIN, Part, is_part_in
from splatwear.body.regions import compute_region_weights
from splatwear.garments.canonical_body import CanonicalBody
from splatwear.garments.garment import Category
from splatwear.geometry.knn import PointIndex, compute_nearest_distance

_COLOR_BLEED_METERS = 0.012  # A garment's color bleeds this far into adjacent skin.


def select_gaussians(avatar: Avatar, mask: Bool[Tensor, " n"], max_distance: float = 0.015) -> Avatar:
    """Return the Gaussians of `avatar` in `mask`, with the part of the mesh under them.

    To avoid holes in the mesh, a face is kept if its nearest Gaussian is kept and is within `max_distance` meters.
    """
    if len(mask) == 0:
        return avatar.select_subset(torch.zeros(len(avatar.mesh.faces), dtype=torch.bool), mask)
    face_centers = avatar.mesh.compute_face_centers()
    distances, nearest = PointIndex(avatar.gaussians.means).query_knn(face_centers, 1, max_distance)
    face_mask = distances[:, 0].isfinite() & mask[nearest[:, 0].clamp_max(len(mask) - 1)]
    return avatar.select_subset(face_mask, mask)


def get_garment_part(category: Category) -> Part:
    """Return the label of a garment of `category`. A dress is an upper garment."""
    return Part.LOWER_GARMENT if category == "lower" else Part.UPPER_GARMENT


def compute_category_mask(body: CanonicalBody, category: Category) -> Bool[Tensor, " v"]:
    """Return a mask of the vertices of `body` that a garment of `category` can cover."""
    y = body.mesh.vertices[:, 1]
    upper = (y > body.crotch_y + 0.04) | (body.arm_weights > 0.5)
    lower = (y < body.waist_y) & (body.arm_weights < 0.5)
    mask = {"upper": upper, "lower": lower, "dress": upper | lower}[category]
    return mask & (body.regions.head < 0.2) & (body.regions.hands + body.regions.feet < 0.6)


def compute_old_garment_mask(person: Avatar, body: CanonicalBody, category: Category) -> Bool[Tensor, " n"]:
    """Return a mask of the Gaussians that a new garment replaces: the old garment and the skin adjacent to it.

    Args:
        person: The avatar, in the canonical pose.
        body: The body of `person`.
        category: Of the new garment. If `person` wears a dress, `upper` and `lower` replace only half of it.
    """
    means, parts = person.gaussians.means, person.gaussian_parts
    upper, lower = parts == Part.UPPER_GARMENT, parts == Part.LOWER_GARMENT
    regions = compute_region_weights(person.weights[person.mesh.faces[person.gaussian_faces, 0]])
    on_arms = regions.left_arm + regions.right_arm + regions.hands > 0.5
    below_waist = (means[:, 1] < body.waist_y) & ~on_arms
    wears_dress = lower.sum() < 0.25 * (upper & below_waist).sum()
    if wears_dress:
        upper, lower = (upper | lower) & ~below_waist, (upper | lower) & below_waist
    else:
        # Regardless of the labels, nothing on the chest or the arms is a lower garment.
        is_mislabeled = lower & (on_arms | (means[:, 1] > body.waist_y + 0.1))
        upper, lower = upper | is_mislabeled, lower & ~is_mislabeled
    mask = {"upper": upper, "lower": lower, "dress": upper | lower}[category]
    if category != "upper" and lower.any():
        mask = mask | _find_mislabeled_cuffs(person, body, lower)
    is_skin = is_part_in(parts, *BODY_SKIN) & ((parts != Part.HANDS) | (category != "lower"))
    return mask | (is_skin & compute_nearest_distance(means[mask], means, _COLOR_BLEED_METERS).isfinite())


def _find_mislabeled_cuffs(person: Avatar, body: CanonicalBody, lower: Bool[Tensor, " n"]) -> Bool[Tensor, " n"]:
    """Find trouser cuffs that hang over the shoes and are labeled as shoes, by their color's similarity to `lower`."""
    means, colors = person.gaussians.means, person.gaussians.colors
    cuffs = (person.gaussian_parts == Part.SHOES) & (means[:, 1] > body.joints["left_ankle"][1] - 0.03)
    if cuffs.any():
        distances, neighbors = PointIndex(means[lower]).query_knn(means[cuffs], 16)
        has_similar_color = (colors[lower][neighbors].median(1).values - colors[cuffs]).norm(dim=1) < 0.1
        is_loose = body.surface.project_points(means[cuffs]).heights > 0.012
        cuffs[cuffs.clone()] = has_similar_color & is_loose & (distances[:, 0] < 0.1)
    return cuffs
