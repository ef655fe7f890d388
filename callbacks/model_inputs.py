"""Pass a datamodule's outputs to a model whose networks depend on the data."""

from typing import Any, Protocol, runtime_checkable

from lightning import Callback, LightningModule, Trainer


@runtime_checkable
class ModelInputProvider(Protocol):
    """A datamodule that computes what its model is built from, such as AvatarVTON's templates."""

    def build_model_inputs(self) -> Any:
        """Return the argument for the model's `initialize`."""


@runtime_checkable
class InitializableModel(Protocol):
    """A LightningModule that creates its networks from a datamodule's outputs."""

    def is_initialized(self) -> bool:
        """Return whether `initialize` has been called."""

    def initialize(self, inputs: Any) -> None:
        """Create the networks from `inputs`."""


class InitializeModel(Callback):
    """Call `model.initialize(datamodule.build_model_inputs())`, if the model has that method and is not initialized.

    This runs after the datamodule's `setup`, in which the ranks share the work of building the data.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        is_supported = isinstance(datamodule, ModelInputProvider)
        if is_supported and isinstance(pl_module, InitializableModel) and not pl_module.is_initialized():
            pl_module.initialize(datamodule.build_model_inputs())
