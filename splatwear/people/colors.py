"""sRGB colors as tuples of floats in [0, 1]."""

from random import Random

Rgb = tuple[float, ...]


def parse_hex_colors(codes: str) -> tuple[Rgb, ...]:
    """Parse `codes`, a space-separated list of RRGGBB hex codes."""
    return tuple(tuple(channel / 255 for channel in bytes.fromhex(code)) for code in codes.split())


def mix_colors(first: Rgb, second: Rgb, weight: float) -> Rgb:
    """Interpolate linearly from `first` (`weight` 0) to `second` (`weight` 1)."""
    return tuple(start + (end - start) * weight for start, end in zip(first, second, strict=True))


def jitter_color(color: Rgb, rng: Random, amplitude: float) -> Rgb:
    """Scale `color` randomly: all channels by up to 2 x `amplitude`, and each channel by up to `amplitude` more."""
    brightness = 1 + 2 * rng.uniform(-amplitude, amplitude)
    return tuple(min(1.0, channel * (brightness + rng.uniform(-amplitude, amplitude))) for channel in color)
