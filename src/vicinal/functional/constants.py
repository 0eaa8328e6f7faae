"""Reading the values of an argument, where that is safe."""

import numpy as np

from vicinal.frameworks.base import Framework
from vicinal.ops.argument_types import ArrayLike
from vicinal.ops.op import Array


def get_constant_value(framework: Framework, value: ArrayLike) -> Array | None:
    """`value` as a NumPy array or a tensor on its device, or None if it is being traced or differentiated."""
    if isinstance(value, np.ndarray | list | tuple):
        return np.asarray(value)
    return None if framework.is_differentiated(value) else framework.get_concrete_value(value)
