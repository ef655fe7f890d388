"""Select the config files of a run, in the order in which they override each other."""

from collections.abc import Sequence
from pathlib import Path

import torch
from lightning.pytorch.utilities import rank_zero_only

from splatwear import configs
from splatwear.utils.errors import SplatwearError, check_choice
from splatwear.utils.progress import get_logger

CONFIG_DIRECTORY = Path(configs.__file__).parent
# The files that each profile layers on a packaged config, where they exist. The braces stand for its file name.
_OVERLAYS = {"paper": (), "cpu": ("cpu/{}",), "quick": ("cpu/{}", "quick/trainer.yaml")}
PROFILES = ("auto", *_OVERLAYS)

log_on_rank_zero = rank_zero_only(get_logger(__name__).info)


def layer_configs(names: Sequence[Path | str], profile: str) -> list[Path]:
    """Return the files to read, later ones taking precedence, and log what `profile` does.

    Args:
        names: Paths, or file names of packaged configs.
        profile: One of `PROFILES`. It applies only if the first name is a packaged config, and its overlays come
            before the other files, so it never overrides a value in a user's file.
    """
    check_choice("profile", profile, PROFILES)
    paths = [_find_config(str(name)) for name in names]
    if not paths or paths[0].resolve().parent != CONFIG_DIRECTORY.resolve():
        if profile != "auto":
            raise SplatwearError(
                f"--profile {profile} applies only to packaged configs and would override yours. Omit it, or pass a "
                "packaged config first and your changes after it: --config seamfix.yaml --config CHANGES.yaml."
            )
        if paths:
            log_on_rank_zero(f"Profile: none; {paths[0]} is used as written.")
        return paths
    packaged, *user_files = paths
    reason = "as requested"
    if profile == "auto":
        profile, reason = ("paper", "CUDA found") if torch.cuda.is_available() else ("cpu", "no CUDA found")
    candidates = (pattern.format(packaged.name) for pattern in _OVERLAYS[profile])
    overlays = [name for name in candidates if (CONFIG_DIRECTORY / name).is_file()]
    if overlays:
        effect = f"{' with '.join(overlays)} scales {packaged.name} down."
    else:
        advice = " Training takes hours; --profile quick takes minutes." if profile == "paper" else ""
        effect = f"{packaged.name} is used as written.{advice}"
    log_on_rank_zero(f"Profile: {profile} ({reason}); {effect}")
    return [packaged, *(CONFIG_DIRECTORY / name for name in overlays), *user_files]


def _find_config(name: str) -> Path:
    path = Path(name)
    if path.is_file():
        return path
    if name == path.name and path.suffix.lower() == ".yaml" and (CONFIG_DIRECTORY / name.lower()).is_file():
        return CONFIG_DIRECTORY / name.lower()
    packaged = ", ".join(sorted(config.name for config in CONFIG_DIRECTORY.glob("*.yaml")))
    raise SplatwearError(f"There is no config {name}. Pass a YAML file, or one of {packaged}.")
