"""Animatable Gaussians' StyleUNet without custom CUDA kernels: one encoder, and separate front and back decoders."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from splatwear.ops.winograd import convolve_same
from splatwear.utils.errors import SplatwearError

FeatureMaps = Float[Tensor, "1 channels h w"]
_LEAKY_RELU_SLOPE = 0.2
_ACTIVATION_GAIN = math.sqrt(2)
_MAPPING_LR_MULTIPLIER = 0.01
_HAAR_MATRIX = torch.tensor([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]) / 2
_BLUR_TAPS = torch.tensor([1, 3, 3, 1]) / 8


class Conv(nn.Module):
    """A StyleGAN2 convolution, with an equalized learning rate and any style modulation applied to the weights.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        kernel_size: Side length of the kernel, which must be odd.
        style_dim: Length of the style vector, or 0 for no modulation.
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3, style_dim: int = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels, kernel_size, kernel_size))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        # The affine map from the style to a gain for each input channel.
        self.gains = nn.Parameter(torch.randn(in_channels, style_dim)) if style_dim else None
        self.gain_bias = nn.Parameter(torch.ones(in_channels)) if style_dim else None

    def compute_filters(self, style: Float[Tensor, " style"] | None = None, demodulate: bool = True) -> Tensor:
        """Return the effective weights, with the shape of `weight`.

        Args:
            style: The style vector to modulate by, if any.
            demodulate: Whether to normalize each modulated filter to unit norm. Otherwise, and without modulation, the
                filters are divided by the square root of the fan-in.
        """
        if style is None or self.gains is None:
            return self.weight / math.sqrt(self.weight[0].numel())
        weight = self.weight * F.linear(style / math.sqrt(len(style)), self.gains, self.gain_bias)[:, None, None]
        if demodulate:
            return weight * (weight.square().sum((1, 2, 3), keepdim=True) + 1e-8).rsqrt()
        return weight / math.sqrt(weight[0].numel())

    def forward(self, features: FeatureMaps, blur_kernel: Float[Tensor, "4 4"] | None = None) -> FeatureMaps:
        """Convolve `features` without modulation, then activate. With `blur_kernel`, also blur and downsample by 2."""
        # Applying the activation's gain to the weights saves a pass over the features.
        weight = _ACTIVATION_GAIN * self.compute_filters()
        bias = _ACTIVATION_GAIN * self.bias
        if blur_kernel is None:
            return F.leaky_relu_(convolve_same(features, weight, bias), _LEAKY_RELU_SLOPE)
        return F.leaky_relu_(F.conv2d(_blur_maps(features, blur_kernel, 2), weight, bias, stride=2), _LEAKY_RELU_SLOPE)


class _DecoderStage(nn.Module):
    """Upsample one decoder's features by 2, and predict this resolution's term of the output as Haar wavelet bands."""

    haar_matrix: Float[Tensor, "4 4"]

    def __init__(self, in_channels: int, width: int, out_channels: int, style_dim: int) -> None:
        super().__init__()
        self.up = Conv(in_channels, width, 3, style_dim)
        self.conv = Conv(width, width, 3, style_dim)
        self.head = Conv(width, 4 * out_channels, 1, style_dim)
        # The strength of the noise that is added after `up` and after `conv`.
        self.noisiness = nn.Parameter(torch.zeros(2))
        nn.init.zeros_(self.head.weight)
        self.register_buffer("haar_matrix", _HAAR_MATRIX.clone(), persistent=False)

    def forward(
        self,
        features: FeatureMaps,
        style: Float[Tensor, " style"],
        noise: Float[Tensor, "2 h w"],
        blur_kernel: Float[Tensor, "4 4"],
    ) -> tuple[FeatureMaps, FeatureMaps]:
        """Return the features at twice the input's size, and the output term at four times its size."""
        noise = (noise * (_ACTIVATION_GAIN * self.noisiness)[:, None, None]).to(features.dtype)

        weight = 4 * _ACTIVATION_GAIN * self.up.compute_filters(style).transpose(0, 1)
        features = _blur_maps(F.conv_transpose2d(features, weight, stride=2), blur_kernel, 1)
        bias = _ACTIVATION_GAIN * self.up.bias.to(features.dtype)[:, None, None]
        features = F.leaky_relu_(features.add_(noise[0]).add_(bias), _LEAKY_RELU_SLOPE)

        weight = _ACTIVATION_GAIN * self.conv.compute_filters(style)
        features = convolve_same(features, weight, _ACTIVATION_GAIN * self.conv.bias)
        features = F.leaky_relu_(features.add_(noise[1]), _LEAKY_RELU_SLOPE)

        # The inverse Haar transform is a fixed linear mix of the bands and a pixel shuffle. The mix is applied to the
        # head's weights instead of its output.
        weight, bias = (
            (self.haar_matrix @ tensor.view(-1, 4, tensor[0].numel())).view_as(tensor)
            for tensor in (self.head.compute_filters(style, demodulate=False), self.head.bias)
        )
        # As a matrix product, the 1x1 convolution has a channels-first output, like the gradient from `grid_sample`.
        subpixels = torch.addmm(bias[:, None], weight.flatten(1), features.movedim(1, 3).flatten(0, 2).T)
        return features, F.pixel_shuffle(subpixels.view(1, -1, *features.shape[2:]), 2)


class StyleUNet(nn.Module):
    """Map a position map to a front and a back map at twice its resolution. The output is zero at initialization.

    Args:
        in_channels: Channels of the input map.
        out_channels: Channels of each output map.
        size: Side length of an output map in pixels; 1024 in the paper.
        width: Channels of the highest-resolution skip connection; 128 in the paper.
        view_conditioned: Whether the last decoder stage is also conditioned on the view direction.
    """

    noise: Float[Tensor, "2 h w"]
    blur_kernel: Float[Tensor, "4 4"]

    def __init__(
        self, in_channels: int, out_channels: int, size: int = 1024, width: int = 128, view_conditioned: bool = False
    ) -> None:
        super().__init__()
        if size not in (64, 128, 256, 512, 1024, 2048) or width < 2 or width % 2:
            raise SplatwearError(
                "A StyleUNet's size must be a power of two in [64, 2048] and its width a positive even number, "
                f"got size {size} and width {width}."
            )
        bottleneck_size = min(8, size / 32)
        level_count = round(math.log2(size / 4 / bottleneck_size))
        style_dim = 4 * width
        widths = [min(width << level, 4 * width) for level in range(level_count + 1)]
        # The last column of each mapping layer is its bias, which starts at zero.
        self.mapping = nn.ParameterList(
            torch.randn(style_dim, style_dim + 1) * F.pad(torch.ones(style_dim), (0, 1)) / _MAPPING_LR_MULTIPLIER
            for _ in range(2)
        )
        self.stem = Conv(in_channels, width)
        self.encoder = nn.ModuleList(
            nn.ModuleList([Conv(in_channels, fine, 1), Conv(fine, fine), Conv(fine, coarse)])
            for fine, coarse in pairwise(widths)
        )
        skip_widths = widths[::-1]
        stage_widths = [*widths[-2::-1], width // 2]
        self.fusions = nn.ModuleList(
            Conv(skip_width * (2 if index else 1), skip_width) for index, skip_width in enumerate(skip_widths)
        )
        # The front decoder and the back decoder.
        self.sides = nn.ModuleList(
            nn.ModuleList(
                _DecoderStage(skip_width, stage_width, out_channels, style_dim)
                for skip_width, stage_width in zip(skip_widths, stage_widths, strict=True)
            )
            for _ in range(2)
        )
        self.view = None
        if view_conditioned:
            self.view = nn.Sequential(
                nn.Conv2d(1, width // 2, 4, 2, 1),
                nn.LeakyReLU(_LEAKY_RELU_SLOPE),
                nn.Conv2d(width // 2, width, 4, 2, 1),
            )
        self.register_buffer("noise", torch.randn(2, size // 2, size // 2))
        self.register_buffer("blur_kernel", _BLUR_TAPS.outer(_BLUR_TAPS), persistent=False)

    def forward(
        self, image: FeatureMaps, view_cosines: Float[Tensor, "2 1 h w"] | None = None
    ) -> Float[Tensor, "outputs size both"]:
        """Return the front and back maps side by side, in fp32.

        Args:
            image: The input map, of side length `size / 2`.
            view_cosines: Front and back maps of the cosine between the normal and the view direction, of the same side
                length. Required with `view_conditioned`, and ignored otherwise.
        """
        # The mapping network's input is constant, so the style depends only on its weights.
        style = image.new_ones(len(self.mapping[0]))
        for layer in self.mapping:
            projected = layer[:, :-1] @ style / math.sqrt(len(style)) + layer[:, -1]
            style = _ACTIVATION_GAIN * F.leaky_relu(_MAPPING_LR_MULTIPLIER * projected, _LEAKY_RELU_SLOPE)

        image = image.contiguous(memory_format=torch.channels_last)
        skips = [self.stem(image, self.blur_kernel)]
        for level in self.encoder:
            from_image, conv, downsample = level.children()
            image = _blur_maps(image, self.blur_kernel, 1)[..., ::2, ::2]
            skips.append(downsample(conv(skips[-1] + from_image(image)), self.blur_kernel))
        view_features = None
        if self.view is not None:
            view_features = F.interpolate(self.view(view_cosines), scale_factor=2, mode="bilinear")
        bottleneck = self.fusions[0](skips.pop())

        side_outputs = []
        for side, stages in enumerate(self.sides):
            features = bottleneck
            output = None
            for index, stage in enumerate(stages):  # type: ignore[arg-type, var-annotated]
                if index == len(skips) and view_features is not None:
                    features = features + view_features[side]
                if index > 0:
                    features = self.fusions[index](torch.cat([features, skips[-index]], 1))
                noise = self.noise[:, : 2 * features.shape[2], : 2 * features.shape[3]]
                features, term = stage(features, style, noise, self.blur_kernel)
                output = term if output is None else term + F.interpolate(output, scale_factor=2, mode="bilinear")
            side_outputs.append(output)
        return torch.cat(side_outputs, 3)[0].float()  # type: ignore[arg-type]

    @torch.no_grad()
    def zero_output_heads(self, first_channel: int = 0) -> None:
        """Reset the output channels from `first_channel` onward to zero, keeping the learned features."""
        for stage in self.modules():
            if isinstance(stage, _DecoderStage):
                # Each output channel has four Haar bands.
                stage.head.weight[4 * first_channel :] = 0
                stage.head.bias[4 * first_channel :] = 0


def _blur_maps(maps: FeatureMaps, kernel: Float[Tensor, "4 4"], padding: int) -> FeatureMaps:
    """Blur each channel. There is no bias, since a bias gradient would also trigger computing the fixed kernel's."""
    channel_count = maps.shape[1]
    return F.conv2d(maps, kernel.to(maps.dtype).expand(channel_count, 1, 4, 4), padding=padding, groups=channel_count)
