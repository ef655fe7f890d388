"""Patching the body's surface around the neck and under removed hair."""

import torch

from splatwear import Animator
from splatwear.body.skeleton import JOINT
from splatwear.editing.hole_filling import fill_holes
from splatwear.editing.surface_layers import BodySurface


def test_fill_holes_patches_neck_but_not_raised_arm_touching_removed_hair(avatars):
    avatar = avatars(0)
    pose = torch.zeros_like(avatar.body.pose)
    pose[JOINT["left_shoulder"], 2] = 2.0
    posed = Animator(avatar).posed(pose, avatar.body.translation)
    wrist, neck = posed.joints[[JOINT["left_wrist"], JOINT["neck"]]]
    assert wrist[1] > neck[1], "The wrist must be above the neck plane, where surfaces are patched as neck."

    removed_hair = wrist + torch.tensor([[0.0, 0.0, 0.04]])
    filled = fill_holes(posed, BodySurface(posed.body), removed_hair)
    added_means = filled.gaussians.means[len(posed.gaussians) :]
    assert ((added_means - wrist).norm(dim=1) < 0.1).sum() == 0
    assert ((added_means - neck).norm(dim=1) < 0.1).sum() > 100
