"""Validation of shapes, indices, positions and ragged batches, shared by the point ops.

The value checks take NumPy arrays or tensors, and copy only a few scalars from a device.
"""

import functools
import math
import warnings

import numpy as np

from vicinal.ops.layout import Layout
from vicinal.ops.op import Array, Spec
from vicinal.ops.rounding import ceil_div

MAX_PRECISE_COORDINATE = 16.0  # in float32; beyond it, `check_positions` may warn of lost precision
MAX_POINTS = 2**31 - 1  # because indices are int32
INDEX_DTYPE = np.dtype(np.int32)
_SAMPLED_ROW_COUNT = 256
_MAX_CACHED_CLOUDS = 4096


def split_rows(layout: Layout, name: str, spec: Spec, column_name: str) -> tuple[int, int]:
    """The row count and the column count of the argument `name`."""
    if len(spec.shape) not in (2, 3):
        axes = f"{column_name}, points" if layout.channels_first else f"points, {column_name}"
        raise ValueError(f"{name} has shape {spec.shape}; it must be [{axes}] or [batch, {axes}]")
    _, (row_count,), column_count = layout.split(name, spec.shape)
    return row_count, column_count


def split_positions(layout: Layout, name: str, spec: Spec) -> tuple[int, int]:
    """The number of points per cloud, and of coordinates per point."""
    point_count, dims = split_rows(layout, name, spec, "coordinates")
    if dims == 0:
        raise ValueError(f"{name} has shape {spec.shape}; a point needs at least one coordinate")
    if layout.split(name, spec.shape)[0] * point_count > MAX_POINTS:
        raise ValueError(f"{name} has shape {spec.shape}; a call may have at most {MAX_POINTS} points")
    return point_count, dims


def check_same_batch(**specs: Spec | None) -> None:
    (name, spec), *others = ((name, spec) for name, spec in specs.items() if spec)
    for other_name, other in others:
        if other.shape[:-2] != spec.shape[:-2]:
            raise ValueError(
                f"{name} has shape {spec.shape} and {other_name} has shape {other.shape}; "
                "they need the same batch axis, or none"
            )


def check_index_type(name: str, spec: Spec) -> None:
    if spec.dtype not in (np.int32, np.int64):
        raise TypeError(f"{name} has dtype {spec.dtype}; it must be int32 or int64")


def is_same_view(a: Array, b: Array) -> bool:
    if isinstance(a, np.ndarray):
        return a.__array_interface__ == b.__array_interface__
    return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())


def _find_true_indices(mask: Array) -> Array:
    """The flat indices of the true entries of `mask`."""
    indices = mask.reshape(-1).nonzero()
    return indices[0] if isinstance(indices, tuple) else indices[:, 0]


def _describe_first_invalid(array: Array, is_invalid: Array) -> str:
    coordinates = np.unravel_index(int(_find_true_indices(is_invalid)[0]), tuple(array.shape))
    return f"{array[coordinates]} in row {coordinates[1]}" + (f" of cloud {coordinates[0]}" if len(array) > 1 else "")


def check_indices(name: str, indices: Array, point_count: int) -> None:
    if 0 in indices.shape:
        return
    # Viewed as unsigned, negative indices are large, so one pass validates indices that contain no -1.
    if isinstance(indices, np.ndarray) and indices.view(f"u{indices.itemsize}").max() < point_count:
        return
    if (indices.min() < -1) | (indices.max() >= point_count):
        raise IndexError(
            f"{name} holds {_describe_first_invalid(indices, (indices < -1) | (indices >= point_count))}; "
            f"with {point_count} points, an index must be from 0 to {point_count - 1}, or -1 for an empty slot"
        )


def get_max_coordinate(positions: Array) -> float:
    """The largest coordinate for which squared distances stay finite."""
    return math.sqrt(np.finfo(f"f{positions.itemsize}").max / (8 * positions.shape[-1]))


def check_positions(name: str, positions: Array) -> None:
    """Raise if squared distances would not be finite. Warn if float32 is too coarse for the point spacing."""
    if 0 in positions.shape:
        return
    dtype, limit = f"float{8 * positions.itemsize}", get_max_coordinate(positions)
    low, high = float(positions.min()), float(positions.max())
    if not -limit <= low <= high <= limit:
        raise ValueError(
            f"{name} holds {_describe_first_invalid(positions, ~(abs(positions) <= limit))}; "
            f"a coordinate must be finite, and within ±{limit:.0e} in {dtype}"
        )
    if dtype == "float32" and max(-low, high) > MAX_PRECISE_COORDINATE:
        _warn_if_imprecise(name, positions[0])


def _warn_if_imprecise(name: str, cloud: Array) -> None:
    sample = cloud[:: ceil_div(len(cloud), _SAMPLED_ROW_COUNT)]
    sample = sample if isinstance(sample, np.ndarray) else np.array(sample.tolist(), np.float32)
    low, high = sample.min(0), sample.max(0)
    extent = float((high - low).max())
    max_magnitude = np.maximum(-low, high)[low < high].max(initial=0)
    spacing = extent / math.sqrt(len(cloud))  # assumes a surface, as in a scan
    if max_magnitude > 8 * extent and np.spacing(max_magnitude) > spacing / 32:
        warnings.warn(
            f"{name} is float32 and is {max_magnitude:.3g} from the origin, where its resolution is "
            f"{np.spacing(max_magnitude):.2g}, but its points are about {spacing:.2g} apart; "
            "subtract an origin before converting to float32, or pass float64",
            RuntimeWarning,
            stacklevel=2,
        )


def check_batch_shape(name: str, batch: Spec | None, positions: Spec, point_count: int) -> None:
    if batch is None:
        return
    if len(positions.shape) == 3:
        raise ValueError(f"{name} is given for an array of shape {positions.shape}, which has a batch axis already")
    if batch.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {batch.dtype}; it must hold integers")
    if batch.shape != (point_count,):
        raise ValueError(f"{name} has shape {batch.shape}; it needs one entry per point, shape {(point_count,)}")


def check_batch(name: str, batch: Array) -> None:
    if batch is None or not len(batch):
        return
    if (descents := batch[1:] < batch[:-1]).any():
        row = int(_find_true_indices(descents)[0]) + 1
        raise ValueError(f"{name} falls from {batch[row - 1]} to {batch[row]} in row {row}; it must be sorted")
    if batch[0] < 0:
        raise ValueError(f"{name} holds {batch[0]} in row 0; cloud indices start at 0")


def compute_cloud_sizes(batch: Array) -> np.ndarray:
    """The point count of each non-empty cloud of a sorted batch vector."""
    last_rows = _find_true_indices(batch[1:] != batch[:-1]).tolist()
    return np.diff([-1, *last_rows, len(batch) - 1]) if len(batch) else np.zeros(0, np.int64)


def compute_cloud_ranges(
    shape: tuple[int, ...], batch: np.ndarray | None, cloud_ids: np.ndarray | None = None
) -> np.ndarray:
    """The `[start, stop]` row range of each cloud of an array of `shape`, `[clouds, points, ...]`.

    With a `batch` vector, the ranges are those of `cloud_ids`, by default of all non-empty clouds.
    """
    if batch is None:
        return (_compute_uniform_ranges if shape[0] <= _MAX_CACHED_CLOUDS else _compute_uniform_ranges.__wrapped__)(
            *shape[:2]
        )
    cloud_ids = find_cloud_ids(batch) if cloud_ids is None else cloud_ids
    return np.stack([np.searchsorted(batch, cloud_ids, "left"), np.searchsorted(batch, cloud_ids, "right")], 1)


@functools.lru_cache(maxsize=32)
def _compute_uniform_ranges(cloud_count: int, point_count: int) -> np.ndarray:
    return (np.arange(cloud_count)[:, None] + (0, 1)) * point_count


def find_cloud_ids(batch: np.ndarray) -> np.ndarray:
    return np.concatenate([batch[:1], batch[1:][batch[1:] != batch[:-1]]])
