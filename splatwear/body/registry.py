"""Lookup of body models by name."""

from functools import cache

from splatwear.body.anny_body import load_anny
from splatwear.body.model import BodyModel
from splatwear.body.smplx_body import load_smplx
from splatwear.utils.errors import SplatwearError

_SMPLX_GENDERS = {"smplx": "neutral", "smplx-female": "female", "smplx-male": "male"}


@cache
def load_body_model(name: str = "anny") -> BodyModel:
    """Load and cache the body model `name`: `anny`, `smplx`, `smplx-female` or `smplx-male`."""
    if name == "anny":
        return load_anny()
    if name in _SMPLX_GENDERS:
        return load_smplx(name, _SMPLX_GENDERS[name])
    raise SplatwearError(f"The body model must be one of anny, {', '.join(_SMPLX_GENDERS)}, got {name!r}.")
