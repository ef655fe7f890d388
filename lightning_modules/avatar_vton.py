"""The LightningModule that trains AvatarVTON (Sec. III-D)."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torchmetrics import Metric

from splatwear.avatar.avatar import Avatar
from splatwear.datamodules.batches import crop_to_region
from splatwear.garments.template import GarmentTemplate
from splatwear.lightning_modules.avatar_vton_schedule import LearningRateSchedule
from splatwear.lightning_modules.compilable import CompilableModule
from splatwear.lightning_modules.extra_metrics import ExtraMetrics
from splatwear.lightning_modules.losses import TryOnLoss
from splatwear.lightning_modules.training_length import compute_progress, get_step_limit
from splatwear.metrics.perceptual import Perceptual
from splatwear.metrics.region import RegionLpips, RegionPsnr
from splatwear.model_zoo.avatar_vton.discriminator import Discriminator
from splatwear.model_zoo.avatar_vton.model import FILE_NAME, Architecture, AvatarVTONModel, AvatarVTONOutput
from splatwear.utils.device import get_compute_device
from splatwear.utils.errors import SplatwearError
from splatwear.vton.flow_rectifier import FlowRectifier, FlowRectifierConfig, warp_frame
from splatwear.vton.frames import Box, Frame, composite_over_background, crop_to_box, render_rgba
from splatwear.vton.template_builder import TrainingInputs
from splatwear.vton.template_serialization import decode_template, encode_template

_BACKGROUND_GRAY = 0.5
# The drift term is scaled as if frames had this height.
_DRIFT_REFERENCE_PIXELS = 400
# The prefix of the networks' weights in version 1 of the checkpoint format, and in the state dict.
_STORED_PREFIX = "dresser."
_MODEL_PREFIX = "model."
# The submodules whose pretrained weights are loaded at every start, and so are left out of checkpoints.
_PRETRAINED_PREFIXES = ("perceptual.", "lpips.", "extra_metrics.")


class _BranchLoss(NamedTuple):
    """One branch's L1 and regularizers, and the window that LPIPS and the discriminator see.

    Args:
        windows: The same square of the render, of the rectified frame and of the original frame.
        window_weight: The window's fraction of the box. Unweighted, the few Gaussians inside it would receive far
            larger gradients than the rest, and become mottled.
    """

    loss: Float[Tensor, ""]
    windows: Float[Tensor, "3 3 side side"]
    window_weight: float


class AvatarVTON(CompilableModule):
    """Learn a person, and the same person in a garment from a teacher's frames.

    The networks' shapes depend on the person and the garment, so they exist only after `initialize`.

    Args:
        architecture: The networks' sizes.
        perceptual: The VGG16 behind LPIPS.
        loss: The weights of the loss terms.
        flows: How the teacher's frames are rectified; null trains on them unchanged.
        source: A run, or its weights, whose source branch and deformer to start from. They are frozen if only the
            target is trained.
        learning_rate: The StyleUNets' equalized learning rate. All learning rates decay along a cosine.
        detail_rate: The learning rate of the per-Gaussian parameters.
        discriminator_width: The channels of the discriminator's first layer.
        target_trains_deformer: As in the paper. The deformer then learns some of the teacher's errors as folds.
        settling_rounds: A target that is trained alone from projected frames first makes this many passes over them
            in which only its per-Gaussian parameters and the flows are optimized, at under half the cost of a step.
        compile: Whether to train under `torch.compile`. Compiling takes minutes, so it suits long runs.
        metrics: Further validation metrics by name. Each is updated with the render and the target image.
    """

    def __init__(
        self,
        architecture: Architecture,
        perceptual: Perceptual,
        loss: TryOnLoss,
        flows: FlowRectifierConfig | None = None,
        source: Path | None = None,
        learning_rate: float = 5e-4,
        detail_rate: float = 1e-3,
        discriminator_width: int = 64,
        target_trains_deformer: bool = False,
        settling_rounds: int = 3,
        compile: bool = False,
        metrics: dict[str, Metric] | None = None,
    ) -> None:
        super().__init__(compile)
        self.architecture = architecture
        self.perceptual = perceptual
        self.loss = loss
        self.flow_config = flows
        self.source = source
        self.learning_rate = learning_rate
        self.detail_rate = detail_rate
        self.discriminator_width = discriminator_width
        self.target_trains_deformer = target_trains_deformer
        self.settling_rounds = settling_rounds
        self.psnr = RegionPsnr()
        self.lpips = RegionLpips(perceptual)
        self.extra_metrics = ExtraMetrics(metrics)
        self.discriminator: Discriminator | None = None
        self.flows: FlowRectifier | None = None
        self._inputs: TrainingInputs | None = None

    @property
    def inputs(self) -> TrainingInputs:
        """What the networks were built from."""
        if self._inputs is None:
            raise SplatwearError("AvatarVTON is not initialized. Give its Trainer callbacks=with_safeguards([...]).")
        return self._inputs

    def is_initialized(self) -> bool:
        """Return whether `initialize` has been called."""
        return self._inputs is not None

    def initialize(self, inputs: TrainingInputs) -> None:
        """Create the networks for the templates in `inputs`."""
        self._inputs = inputs
        self._create_model(inputs.templates)
        if "target" in inputs.templates:
            self.discriminator = Discriminator(self.discriminator_width) if self.loss.adversarial else None
            self.flows = FlowRectifier(inputs.frame_count, self.flow_config) if self.flow_config else None

    def _create_model(self, templates: dict[str, GarmentTemplate]) -> None:
        inputs = self._inputs = self.inputs._replace(templates=templates)
        self._encoded_templates = {name: encode_template(template) for name, template in templates.items()}
        has_source = "source" in templates or self.source is not None
        self.model = AvatarVTONModel(self.architecture, templates, inputs.poses["source" if has_source else "target"])
        if self.source is None:
            return
        starts_exact = inputs.target_start == "exact"
        self.model.load_source(Path(self.source).expanduser(), inputs.person_id, keep_shape=not starts_exact)
        if "source" not in templates and self.model.deformer is not None:
            self.model.deformer.requires_grad_(False)
            if starts_exact:
                self.model.to(get_compute_device()).center_deformer()
                self.model.to(self.device)

    def forward(self, frame: Frame) -> Float[Tensor, "4 h w"]:
        """Render the last branch in `frame`'s pose and view, as RGB over black with its alpha."""
        return render_rgba(self.model(list(self.inputs.templates)[-1], frame, unseen=True).gaussians, frame)

    def training_step(self, batch: dict[str, Frame]) -> Float[Tensor, ""]:
        # Reading a box and rasterizing both wait for the GPU, so all the networks are launched between the two.
        frames = {name: frame.remove_batch_axis() for name, frame in batch.items()}
        boxes = {name: frame.compute_box() for name, frame in frames.items()}
        outputs = {name: self._run_networks(name, frame) for name, frame in frames.items()}
        branches = [self._compute_branch_loss(name, frames[name], boxes[name], outputs[name]) for name in frames]
        total = torch.stack([branch.loss for branch in branches]).sum()
        if self._is_settling():
            self.log("train/loss", total, prog_bar=True, batch_size=1)
            # DDP waits for a gradient of every parameter.
            awaited = self.parameters() if self.trainer.world_size > 1 else ()
            return total + 0 * sum(weight.sum() for weight in awaited if weight.requires_grad)

        predictions, targets, originals = torch.stack([branch.windows for branch in branches], 1)
        if self.loss.lpips:
            # Both branches go through VGG16 together, since small windows spend their time reading its weights.
            lpips = self.get_compiled(self.perceptual)(predictions, targets).lpips
            weighted = (distance * branch.window_weight for distance, branch in zip(lpips, branches, strict=True))
            total = total + self.loss.lpips * sum(weighted)
            self.log("train/lpips", lpips.mean(), batch_size=1)
        self.log("train/loss", total, prog_bar=True, batch_size=1)
        if self.discriminator is None:
            return total
        discriminator_loss, generator_loss = self.get_compiled(self.discriminator)(originals[-1], predictions[-1])
        self.log_dict({"train/discriminator": discriminator_loss, "train/generator": generator_loss}, batch_size=1)
        is_adversarial = compute_progress(self.trainer, self.global_step) >= self.loss.adversarial_start
        generator_weight = is_adversarial * self.loss.adversarial * branches[-1].window_weight
        return total + discriminator_loss + generator_weight * generator_loss

    def _run_networks(self, name: str, frame: Frame) -> AvatarVTONOutput:
        trains_network = not self._is_settling()
        trains_deformer = trains_network and (self.target_trains_deformer or name == next(iter(self.inputs.templates)))
        return self.get_compiled(self.model)(
            name, frame, trains_network=trains_network, trains_deformer=trains_deformer
        )

    def _compute_branch_loss(self, name: str, frame: Frame, box: Box, output: AvatarVTONOutput) -> _BranchLoss:
        original, region = crop_to_box(frame.rgba, box), crop_to_box(frame.region, box)
        if name == "target" and self.flows:
            pixels = frame.get_camera().project(output.gaussians.means)[:, :2]
            rendered, motion = render_rgba(output.gaussians, frame, box, pixels - pixels.detach()).split([4, 2])
            rectified, flow = self._rectify_frame(frame, rendered.detach(), region, box)
            # The flows and the garment could drift together. This is the gradient of the flows' squared length with
            # respect to the Gaussians that they follow, which keeps the garment at its mean position in the frames.
            drift = -(motion * flow * region).mean() * (_DRIFT_REFERENCE_PIXELS / frame.rgba.shape[1]) ** 2
        else:
            rendered, rectified, drift = render_rgba(output.gaussians, frame, box), original, original.new_zeros(())

        # A random background keeps dark cloth from becoming transparent.
        background = torch.rand(3, device=self.device)
        prediction, target, real = (
            composite_over_background(rgba, background) for rgba in (rendered, rectified, original)
        )
        prediction = target.lerp(prediction, region)
        l1 = F.l1_loss(prediction, target)
        self.log_dict({f"train/{name}_l1": l1, f"train/{name}_shift_m": output.mean_displacement}, batch_size=1)

        side, crop_quantile = self.loss.window, torch.rand((), device=self.device)
        images = [image[None] for image in (prediction, target, real)]
        windows = torch.cat(crop_to_region(images, (region * original[3:])[None], side, crop_quantile))
        windows = F.pad(windows, (0, side - windows.shape[3], 0, side - windows.shape[2]))
        loss = (
            l1
            + self.loss.drift * drift
            + self.loss.shift * output.mean_displacement
            + self.loss.deformation * output.deformation
        )
        return _BranchLoss(loss, windows, side**2 / region.numel())

    def _rectify_frame(
        self, frame: Frame, rendered: Float[Tensor, "4 h w"], region: Float[Tensor, "1 h w"], box: Box
    ) -> tuple[Float[Tensor, "4 h w"], Float[Tensor, "2 h w"]]:
        """Update `frame`'s flow against `rendered`, and return the warped frame and its pixel flow, inside `box`."""
        flows, index, (height, width) = self.flows, frame.number, frame.rgba.shape[1:]
        assert flows is not None
        if self._count_settling_steps() or compute_progress(self.trainer, self.global_step) >= flows.settings.start:
            flows.align_frame(index, frame.rgba, rendered, region, box)
            if self.trainer.world_size > 1:
                # Every rank keeps every flow, since any of them may receive the frame next or write the checkpoint.
                for update in zip(*self.all_gather((index, *flows.get_state(index))), strict=True):
                    flows.set_state(*update)
        self.log("train/flow_px", flows.get_state(index)[0][0].norm(dim=0).mean() * height, batch_size=1)
        with torch.autocast(self.device.type, enabled=False):
            flow = flows.compute_dense_flow(index, (height, width), box)
            return warp_frame(frame.rgba, flow, box).clamp(0, 1), flow

    def _count_settling_steps(self) -> int:
        """Return the length of the settling phase, which is at most half of the run."""
        inputs = self.inputs
        if "source" in inputs.templates or inputs.target_start != "projected" or not self.architecture.detail:
            return 0
        frames_per_step = self.trainer.world_size * self.trainer.accumulate_grad_batches
        step_count = self.settling_rounds * inputs.frame_count // frames_per_step
        step_limit = get_step_limit(self.trainer)
        return step_count if step_limit is None else min(step_count, step_limit // 2)

    def _is_settling(self) -> bool:
        return self.global_step < self._count_settling_steps()

    def validation_step(self, batch: Frame) -> None:
        frame = batch.remove_batch_axis()
        images = prepare_for_metrics(self(frame), frame)
        for name, metric in {"psnr": self.psnr, "lpips": self.lpips}.items():
            metric.update(*images)
            self.log(f"val/{name}", metric, prog_bar=name == "psnr", batch_size=1)
        self.log_dict(self.extra_metrics.update_all(*images), batch_size=1)

    def test_step(self, batch: Frame) -> None:
        self.validation_step(batch)

    def predict_step(self, batch: Frame) -> Float[Tensor, "1 3 h w"]:
        return composite_over_background(self(batch.remove_batch_axis()), _BACKGROUND_GRAY)[None]

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        inputs, detail_ids = self.inputs, set(map(id, self._list_detail_parameters()))
        trainable = [weight for weight in self.model.parameters() if weight.requires_grad]
        network = [weight for weight in trainable if id(weight) not in detail_ids]
        detail = [weight for weight in trainable if id(weight) in detail_ids]
        groups: list[dict[str, Any]] = [
            {"params": network, "lr": self.learning_rate},
            # The large epsilon keeps a Gaussian that a frame barely shows from moving.
            {"params": detail, "lr": self.detail_rate, "betas": (0.8, 0.99), "eps": 0.05 / inputs.frame_height**2},
        ]
        if self.discriminator is not None:
            groups.append({"params": list(self.discriminator.parameters()), "lr": 2e-4, "betas": (0.0, 0.99)})
        groups = [group for group in groups if group["params"]]
        starts_exact = "source" not in inputs.templates and inputs.target_start == "exact"
        schedule = LearningRateSchedule(self.trainer, self._count_settling_steps(), starts_exact)
        factors: list[Any] = [
            partial(schedule.compute_factor, trains_while_settling=group["params"] is detail) for group in groups
        ]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=self.can_fuse_optimizer() or None)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _list_detail_parameters(self) -> list[nn.Parameter | None]:
        """The per-Gaussian parameters of each branch, and the deformer's per-joint ones."""
        parameters = [self.model.get_branch(name).detail for name in self.inputs.templates]
        if self.model.deformer is not None and self.model.deformer.correctives is not None:
            parameters.append(self.model.deformer.correctives.detail)
        return parameters

    def bake_avatar(self) -> Avatar:
        """Return the try-on as an avatar that needs no network, in the person's own pose."""
        return self.model.bake_avatar(self.inputs.templates["target"], self.inputs.retained, self.inputs.body)

    def save_weights(self, path: Path) -> None:
        """Write the networks' weights to `path`, for another run's `source`."""
        self.model.save(path, self.inputs.person_id)

    def export(self, directory: Path, source: str, scores: dict[str, float]) -> Path:
        """Write the weights into `directory`, and return the file's path. Its format records no source or scores."""
        self.save_weights(directory / FILE_NAME)
        return directory / FILE_NAME

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trained = {name: t for name, t in checkpoint["state_dict"].items() if not name.startswith(_PRETRAINED_PREFIXES)}
        checkpoint["state_dict"] = _replace_prefix(trained, _MODEL_PREFIX, _STORED_PREFIX)
        checkpoint["subject"] = self.inputs.subject_id
        checkpoint["templates"] = self._encoded_templates
        if self.flows is not None:
            checkpoint["flows"] = {"state": self.flows.state, "steps": self.flows.steps}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get("subject") != self.inputs.subject_id:
            raise SplatwearError("The checkpoint belongs to another person or garment. Pass its run's config.yaml.")
        if checkpoint["templates"].keys() == self._encoded_templates.keys():
            self._create_model({name: decode_template(stored) for name, stored in checkpoint["templates"].items()})
        current = self.state_dict()
        stored = _replace_prefix(checkpoint["state_dict"], _STORED_PREFIX, _MODEL_PREFIX)
        stored |= {name: tensor for name, tensor in current.items() if name.startswith(_PRETRAINED_PREFIXES)}
        current_shapes, stored_shapes = ({name: t.shape for name, t in state.items()} for state in (current, stored))
        flows = checkpoint.get("flows", {})
        has_matching_flows = self.flows is None or ("state" in flows and flows["state"].shape == self.flows.state.shape)
        if current_shapes != stored_shapes or not has_matching_flows:
            raise SplatwearError("The checkpoint has another size or architecture. Pass its run's config.yaml.")
        checkpoint["state_dict"] = stored
        if self.flows is not None:
            self.flows.state, self.flows.steps = flows["state"].to(self.device), flows["steps"].to(self.device)


def prepare_for_metrics(rgba: Float[Tensor, "4 h w"], target: Frame) -> list[Float[Tensor, "1 _c height width"]]:
    """Return `rgba` and `target` over gray, and the mask to score: the slightly dilated person inside the region."""
    mask = target.region * (F.max_pool2d(target.rgba[3:], 5, 1, 2) > 0.5)
    images = [composite_over_background(image, _BACKGROUND_GRAY) for image in (rgba, target.rgba)]
    box = target.compute_box(8)
    return [crop_to_box(image, box)[None] for image in (*images, mask)]


def _replace_prefix(state: dict[str, Tensor], old: str, new: str) -> dict[str, Tensor]:
    return {new + name.removeprefix(old) if name.startswith(old) else name: tensor for name, tensor in state.items()}
