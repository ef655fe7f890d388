"""Read third-party pickles of NumPy arrays with a restricted unpickler, which cannot execute arbitrary code."""

import codecs
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from splatwear.utils.errors import wrap_read_errors

# NumPy's reconstruction functions are private, so they are taken from the `__reduce__` results of instances.
_ALLOWED_GLOBALS: dict[str, Any] = {
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "numpy.core.multiarray._reconstruct": np.zeros(1).__reduce__()[0],
    "numpy.core.multiarray.scalar": np.float64(0).__reduce__()[0],
    "numpy.core.numeric._frombuffer": np.zeros(1).__reduce_ex__(5)[0],
    "trimesh.caching.TrackedArray": np.ndarray,
    "_codecs.encode": lambda text, _encoding: codecs.encode(text, "latin1"),
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}".replace("numpy._core", "numpy.core")
        if qualified_name not in _ALLOWED_GLOBALS:
            raise ValueError(f"the pickle references {qualified_name}, but only arrays are allowed")
        return _ALLOWED_GLOBALS[qualified_name]


def read_pickled_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read the pickled dictionary at `path` and convert each value to an array."""
    with wrap_read_errors(path), path.open("rb") as file:
        return {key: np.asarray(value) for key, value in _ArrayUnpickler(file, encoding="latin1").load().items()}
