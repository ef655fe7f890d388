"""Save the images that the `predict` command produces."""

from typing import Any

from lightning import Callback, LightningModule, Trainer

from splatwear.callbacks.run_directory import get_run_directory, write_run_file
from splatwear.formats.images import encode_png


class WritePredictions(Callback):
    """Write each predicted image to `predictions/RANK-INDEX.png` in the run directory."""

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Resolve the output directory, and reset this rank's image count."""
        self._output_directory = f"{get_run_directory(trainer)}/predictions"
        self._image_count = 0

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Write `outputs`, a batch of channels-first images in [0, 1]."""
        for image in outputs:
            file_name = f"{trainer.global_rank}-{self._image_count:05d}.png"
            write_run_file(self._output_directory, file_name, encode_png(image))
            self._image_count += 1

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Print the output directory on rank zero."""
        if trainer.is_global_zero:
            print(f"Predicted images: {self._output_directory}")
