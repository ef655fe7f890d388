"""A small residual network as the refiner. `mix --seamfix RUN` then uses it, if this package is importable.

python train.py fit --config seamfix.yaml --model.refiner examples.custom_refiner.ResidualRefiner
"""

from jaxtyping import Float
from torch import Tensor, nn

from splatwear.model_zoo.custom_refiner import RefinerNetwork


class ResidualRefiner(RefinerNetwork):
    """Three convolutions that predict a correction, which starts at zero.

    Args:
        width: The number of hidden channels.
    """

    license = "Apache-2.0"

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        output = nn.Conv2d(width, 3, 3, padding=1)
        for weight in output.parameters():
            nn.init.zeros_(weight)
        hidden = [nn.Conv2d(3, width, 5, padding=2), nn.SiLU(), nn.Conv2d(width, width, 5, padding=2), nn.SiLU()]
        self.layers = nn.Sequential(*hidden, output)

    def forward(self, degraded: Float[Tensor, "batch 3 h w"]) -> Float[Tensor, "batch 3 h w"]:
        return degraded + self.layers(degraded)
