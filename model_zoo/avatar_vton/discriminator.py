"""AvatarVTON's discriminator (Eq. 5). The paper gives no architecture; this one is small, since real frames are few."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm


class Discriminator(nn.Module):
    """A spectrally normalized patch discriminator with a receptive field of 38 pixels.

    Args:
        width: Channels of the first layer. Each of the next two layers doubles them.
    """

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        # Input channels, output channels, kernel size, stride and padding.
        layer_arguments = [
            (3, width, 4, 2, 1),
            (width, 2 * width, 4, 2, 1),
            (2 * width, 4 * width, 4, 2, 1),
            (4 * width, 1, 3, 1, 1),
        ]
        self.layers = nn.ModuleList(spectral_norm(nn.Conv2d(*arguments)) for arguments in layer_arguments)

    def forward(
        self, real: Float[Tensor, "3 h w"], fake: Float[Tensor, "3 h w"]
    ) -> tuple[Float[Tensor, ""], Float[Tensor, ""]]:
        """Return the discriminator's and the generator's non-saturating losses for `real` and `fake`, RGB in [0, 1].

        The first has gradients only for the discriminator's weights, and the second only for `fake`. One optimizer step
        on their sum is therefore one step for each network.
        """
        discriminator_path = 2 * torch.stack([real, fake.detach()]) - 1
        generator_path = 2 * fake[None] - 1
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, nn.Conv2d) and layer.bias is not None
            # Read once, since in training each access runs a power iteration of the spectral norm.
            weight = layer.weight
            discriminator_path = F.conv2d(discriminator_path, weight, layer.bias, layer.stride, 1)
            generator_path = F.conv2d(generator_path, weight.detach(), layer.bias.detach(), layer.stride, 1)
            if index < len(self.layers) - 1:
                discriminator_path = F.leaky_relu(discriminator_path, 0.2)
                generator_path = F.leaky_relu(generator_path, 0.2)
        discriminator_loss = (F.softplus(-discriminator_path[0]) + F.softplus(discriminator_path[1])).mean()
        return discriminator_loss, F.softplus(-generator_path).mean()
