"""Makes mypy check the adapter modules against `Framework`. Other code imports them without their types.

The abstract adapter is omitted: it has only the members that the window operators use.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vicinal.frameworks import jax, numpy, tensorflow
    from vicinal.frameworks.base import Framework

    _NUMPY: Framework = numpy
    _JAX: Framework = jax
    _TENSORFLOW: Framework = tensorflow
