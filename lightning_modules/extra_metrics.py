"""The user's own validation metrics, from a module's `metrics` setting."""

from jaxtyping import Float
from torch import Tensor, nn
from torchmetrics import Metric

from splatwear.metrics.region import paste_region


class ExtraMetrics(nn.ModuleDict):
    """torchmetrics image metrics by name, whose `update` takes a prediction and a target. Any weights are frozen."""

    def __init__(self, metrics: dict[str, Metric] | None) -> None:
        super().__init__(metrics)
        self.requires_grad_(False)

    def update_all(
        self,
        prediction: Float[Tensor, "batch 3 h w"],
        target: Float[Tensor, "batch 3 h w"],
        region: Float[Tensor, "batch 1 h w"],
    ) -> dict[str, Metric]:
        """Update each metric with `prediction` pasted into `target` inside `region`, and return them by logged name."""
        metrics = {f"val/{name}": metric for name, metric in self.items() if isinstance(metric, Metric)}
        for metric in metrics.values():
            # Many metrics flatten their inputs with `view`, which rejects a crop or channels-last memory.
            metric.update(paste_region(prediction, target, region).contiguous(), target.contiguous())
        return metrics
