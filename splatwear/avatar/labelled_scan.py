"""A scan with all the annotations that an avatar requires."""

from typing import NamedTuple

from jaxtyping import Float, Int
from torch import Tensor

from splatwear.body.model import BodyParameters
from splatwear.geometry.scan import Scan


class LabelledScan(NamedTuple):
    """A scan with the `Part` of each face, the skinning weights of each vertex and the underlying body's parameters."""

    scan: Scan
    face_parts: Int[Tensor, " f"]
    weights: Float[Tensor, "v joints"]
    body: BodyParameters
