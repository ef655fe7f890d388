"""Convert an avatar from one parametric body model to another."""

from dataclasses import replace

import torch

from splatwear.avatar.avatar import Attribution, Avatar
from splatwear.avatar.parts import Part
from splatwear.body.pose_transfer import transfer_pose
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT
from splatwear.geometry.sampling import sample_mesh_surface
from splatwear.reconstruction.body_fit.solver import COARSE, FINE, MEDIUM, BodyFitter
from splatwear.reconstruction.surface_samples import SurfaceSamples

_SAMPLE_SPACING_METERS = 0.006


def convert_body_model(avatar: Avatar, model_name: str) -> Avatar:
    """Return `avatar` with a body of the model `model_name`, fitted to its current unclothed body.

    The mesh and the Gaussians are unchanged, and pose-dependent dynamics are dropped. An avatar that already uses
    `model_name` is returned as is.
    """
    if avatar.body.model == model_name:
        return avatar
    source_model, target_model = load_body_model(avatar.body.model), load_body_model(model_name)
    source_body = source_model(avatar.body)
    skin = source_body.mesh.select_faces(source_model.exterior_mask[source_body.mesh.faces].all(1))[0]
    surface_points = sample_mesh_surface(skin, _SAMPLE_SPACING_METERS**-2)
    points = skin.interpolate_positions(surface_points)
    samples = SurfaceSamples(
        points=points,
        normals=skin.compute_face_normals()[surface_points.faces],
        colors=torch.zeros_like(points),
        faces=surface_points.faces,
        spacings=torch.full((len(points),), _SAMPLE_SPACING_METERS),
        visible=torch.ones(len(points), dtype=torch.bool),
    )

    rotations = source_body.posed_from_rest[:, :3, :3]
    pose = transfer_pose(rotations, source_model.template_joints, target_model.template_joints)
    body = replace(target_model.create_neutral_parameters(), pose=pose)
    hips = [JOINT["left_hip"], JOINT["right_hip"]]
    body = replace(body, translation=(source_body.joints - target_model(body).joints)[hips].mean(0))
    skin_parts = torch.full_like(surface_points.faces, Part.TORSO_SKIN)
    for stage in (COARSE, MEDIUM, FINE):
        body = BodyFitter(target_model, samples, stage, source_body.joints[JOINT["head"]], skin_parts)(body, 12).body
    attribution = Attribution(target_model.name, target_model.source, target_model.license)
    credits = tuple(dict.fromkeys((*avatar.credits, attribution)))
    return replace(avatar, body=body, joints=target_model(body).joints, credits=credits, dynamics=None)
