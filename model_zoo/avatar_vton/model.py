"""The AvatarVTON model: the source and target branches, and the Non-Linear Deformer that they share."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from splatwear.avatar.animation import Animator
from splatwear.avatar.avatar import Avatar
from splatwear.body.model import BodyParameters
from splatwear.body.skeleton import JOINT
from splatwear.garments.template import GarmentTemplate
from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera
from splatwear.model_zoo.avatar_vton.branch import OUTPUT_CHANNELS, Branch, Shading, activate_deformer_output
from splatwear.model_zoo.avatar_vton.deformer import Correctives, Deformer
from splatwear.model_zoo.avatar_vton.style_unet import StyleUNet
from splatwear.model_zoo.weights_io import check_same_tensors, read_header, read_tensors, write_weights
from splatwear.utils.errors import SplatwearError
from splatwear.vton.bake import bake_deformer
from splatwear.vton.frames import Frame
from splatwear.vton.pose_pca import PosePca
from splatwear.vton.templates import compute_map_center, split_template

FILE_NAME = "avatarvton.safetensors"
_FILE_KIND = "try-on"
_MAX_CENTERING_POSES = 32
_CAMERA_DISTANCE_METERS = 3.5


@dataclass(frozen=True)
class Architecture:
    """The networks' sizes, and which components are enabled.

    Args:
        size: Side length of a StyleUNet's output map, in pixels.
        width: Channels of a StyleUNet's highest-resolution skip connection.
        branch_networks: Whether each branch has a StyleUNet. Without them, the deformer is the paper's single-StyleUNet
            baseline.
        deformer: Whether to use the Non-Linear Deformer. Without it, the pose acts only through skinning.
        detail: Whether to also learn per-Gaussian offsets, and pose correctives for the folds around each joint.
        shading: Whether the deformer scales the color (`grey`), or adds to it as in the paper (`rgb`).
    """

    size: int = 1024
    width: int = 128
    branch_networks: bool = True
    deformer: bool = True
    detail: bool = True
    shading: Shading = "grey"

    def __post_init__(self) -> None:
        if not (self.branch_networks or self.deformer or self.detail):
            raise SplatwearError(
                "branch_networks, deformer and detail are all false, so there is nothing to train. Enable one of them."
            )


class AvatarVTONOutput(NamedTuple):
    """Posed Gaussians, and the two quantities that Eq. 4 regularizes.

    Args:
        gaussians: In the frame's pose, in world coordinates.
        mean_displacement: Mean distance of the trainable Gaussians from the template before skinning, in meters.
        deformation: Mean square of the deformer's raw output, or zero without a deformer.
    """

    gaussians: Gaussians
    mean_displacement: Float[Tensor, ""]
    deformation: Float[Tensor, ""]


class AvatarVTONModel(nn.Module):
    """Predict posed Gaussians of one person in the original outfit (`source`) and in a new garment (`target`).

    Args:
        architecture: Network sizes and enabled components.
        templates: The template of each branch to create, by name. The first also defines the correctives' joint
            positions and the pose PCA's surface points.
        poses: Flattened articulations of the deformer's training poses, from `Rig.compute_articulation`.
    """

    def __init__(
        self, architecture: Architecture, templates: dict[str, GarmentTemplate], poses: Float[Tensor, "poses entries"]
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.poses = poses
        size, width = architecture.size, architecture.width
        self.branches = nn.ModuleDict()
        for name, template in templates.items():
            network = StyleUNet(3, OUTPUT_CHANNELS, size, width) if architecture.branch_networks else None
            self.branches[name] = Branch(template, network, size, architecture.detail)
        first_name = next(iter(templates))
        self.deformer: Deformer | None = None
        if architecture.deformer:
            avatar = templates[first_name].avatar
            correctives = Correctives(avatar.joints - compute_map_center(avatar), size) if architecture.detail else None
            self.deformer = Deformer(StyleUNet(6, OUTPUT_CHANNELS, size, width, view_conditioned=True), correctives)
        first_branch = self.get_branch(first_name)
        front = slice(first_branch.front_count)
        self.pose_pca = PosePca.fit(poses, first_branch.points[front], first_branch.point_weights[front])

    def get_branch(self, name: str) -> Branch:
        """Return the branch called `name`: `source` or `target`."""
        branch = self.branches[name]
        assert isinstance(branch, Branch)
        return branch

    def forward(
        self, name: str, frame: Frame, unseen: bool = False, trains_network: bool = True, trains_deformer: bool = True
    ) -> AvatarVTONOutput:
        """Apply the offsets of Eq. 1-2 to a branch's template, and skin the result.

        Args:
            name: The branch.
            frame: Provides the pose and the camera, on the model's device. Its image is not used.
            unseen: Whether the pose is outside the training set. The deformer then receives its projection onto the
                training poses' PCA space. Skinning always uses the exact pose.
            trains_network: Whether gradients flow into the branch's StyleUNet.
            trains_deformer: Whether gradients flow into the deformer.
        """
        branch = self.get_branch(name)
        deformer_maps = None
        deformation = frame.pose.new_zeros(())
        posed_from_canonical = branch.rig.compute_posed_from_canonical(frame.pose, frame.translation)
        if self.deformer is not None:
            with torch.autocast(frame.pose.device.type, enabled=False):
                articulation = branch.rig.compute_articulation(frame.pose)
                if unseen:
                    articulation = self.pose_pca.project(articulation)
                camera_position = frame.get_camera().position()
                inputs = branch.compute_deformer_inputs(articulation, posed_from_canonical, camera_position)
            with torch.set_grad_enabled(torch.is_grad_enabled() and trains_deformer):
                output = self.deformer(articulation, *inputs)
            deformer_maps = activate_deformer_output(output, self.architecture.shading)
            deformation = output.square().mean()
        canonical = branch.compute_canonical_gaussians(deformer_maps, trains_network)
        posed = branch.pose_gaussians(canonical, posed_from_canonical)
        return AvatarVTONOutput(posed, branch.compute_displacements(canonical).mean(), deformation)

    @torch.no_grad()
    def bake_avatar(self, template: GarmentTemplate, preserved: Avatar | None, body: BodyParameters) -> Avatar:
        """Convert the target branch and the deformer into an avatar that animates without any network.

        Args:
            template: The template that the target branch was created from. Only its trainable part is used.
            preserved: The part of the person that the try-on leaves unchanged, in the canonical pose, if there is any.
            body: Provides the pose and translation of the result.
        """
        branch = self.get_branch("target")
        tensors = branch.compute_canonical_gaussians().tensors().values()
        trained = Gaussians(*(tensor.cpu().contiguous() for tensor in tensors))
        avatar, _ = split_template(template._replace(avatar=replace(template.avatar, gaussians=trained)))
        if preserved is not None:
            avatar = avatar.concatenate(preserved)

        def compute_offset_maps(articulation: Tensor, camera_position: Tensor) -> Tensor:
            output = self._run_target_deformer(articulation, camera_position)
            return activate_deformer_output(output, self.architecture.shading)

        was_training = branch.training
        branch.eval()
        if self.deformer is not None:
            avatar = bake_deformer(avatar, compute_offset_maps, self.pose_pca, self.poses)
        branch.train(was_training)
        return Animator(avatar).posed(body.pose, body.translation)

    @torch.no_grad()
    def center_deformer(self) -> None:
        """Subtract the deformer's mean output over poses and views from all its later outputs.

        The mean compensates for errors in the source's template, so it does not apply to the target's.
        """
        assert self.deformer is not None
        branch = self.get_branch("target").eval()
        stride = -(-len(self.poses) // _MAX_CENTERING_POSES)
        articulations = self.poses[::stride].view(-1, len(JOINT), 3, 4)
        total = torch.zeros(())
        for index, articulation in enumerate(articulations):
            camera = Camera.orbit(torch.zeros(3), _CAMERA_DISTANCE_METERS, 360 * index / len(articulations))
            total = total + self._run_target_deformer(articulation, camera.position())
        self.deformer.mean_output = total / len(articulations)
        branch.train(self.training)

    def save(self, path: Path, person_id: str) -> None:
        """Write all weights to `path`, replacing any existing file. `load_source` checks the stored `person_id`."""
        write_weights(path, _FILE_KIND, self.state_dict(), {"person": person_id}, overwrite=True)

    def load_source(self, path: Path, person_id: str, keep_shape: bool) -> None:
        """Load the source branch and the deformer of an earlier run, and initialize the target's network from it.

        The target's network is a copy of the source's, with its color outputs reset to zero. Its per-Gaussian offsets
        are not loaded.

        Args:
            path: A file that `save` wrote, or the run directory that contains it.
            person_id: Identifies the person. It must equal the one that was passed to `save`.
            keep_shape: Whether to keep the position, scale, rotation and opacity outputs. Otherwise they are reset too.
        """
        path = path / FILE_NAME if path.is_dir() else path
        if read_header(path, _FILE_KIND, {"person"})["person"] != person_id:
            raise SplatwearError(f"{path} was trained on another person. Pass a run that was trained on this person.")
        stored = read_tensors(path)
        state = self.state_dict()
        stored_names = {
            name: name.replace("branches.target.", "branches.source.")
            for name in state
            if name != "branches.target.detail"
        }
        # A scan that is imported again may get other Gaussians, to which the stored offsets do not apply.
        source_offsets = "branches.source.detail"
        if (
            source_offsets in state
            and source_offsets in stored
            and stored[source_offsets].shape != state[source_offsets].shape
        ):
            del stored_names[source_offsets]
        loaded = {name: stored[stored_name] for name, stored_name in stored_names.items() if stored_name in stored}
        check_same_tensors(loaded, {name: state[name] for name in stored_names}, path)
        self.load_state_dict(state | loaded)
        if "target" in self.branches and (network := self.get_branch("target").network) is not None:
            network.zero_output_heads(OUTPUT_CHANNELS - 3 if keep_shape else 0)

    def _run_target_deformer(
        self, articulation: Float[Tensor, "joints 3 4"], camera_position: Float[Tensor, "3"]
    ) -> Float[Tensor, "14 h w"]:
        """Return the deformer's raw output for the target branch, in a pose whose root joint is at rest."""
        assert self.deformer is not None
        branch = self.get_branch("target")
        articulation = articulation.to(branch.points)
        camera_position = camera_position.to(branch.points)
        posed_from_canonical = articulation + torch.eye(3, 4, device=articulation.device)
        inputs = branch.compute_deformer_inputs(articulation, posed_from_canonical, camera_position)
        return self.deformer(articulation, *inputs)
