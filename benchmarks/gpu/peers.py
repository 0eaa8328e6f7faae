"""Other libraries' implementations, as functions of tensors. Each library is optional, so it is imported on use."""

import functools
import itertools
import math

import torch
from torch.nn.functional import max_pool2d, pad

from benchmarks.gpu.mode import select_for_mode

COMPILED = "compiled PyTorch"
PACKAGES = {
    COMPILED: "torch",
    "CuPy": "cupy",
    "cuCIM": "cucim",
    "kornia": "kornia",
    "serron": "serron",
    "jztree": "jztree",
    "cupy-knn": "cupy_knn",
    "torch-fps": "torch_fps",
    "torch-quickfps": "torch_quickfps",
    "OpenCV": "cv2",
    "SciPy": "scipy",
}
FORWARD_ONLY = {"CuPy", "cuCIM"}


def compile_lazily(function):
    """`torch.compile` at the first call, since importing Dynamo takes seconds in each worker."""
    get_compiled = functools.cache(
        lambda: torch.compile(function, dynamic=False, backend=select_for_mode("inductor", "eager"))
    )
    return lambda *arguments: get_compiled()(*arguments)


def dilate_with_shifts(x, heights):
    """The maximum of the window's shifted copies, which the compiler fuses into one kernel."""
    window, sizes = heights.shape, x.shape[2:]
    padded = pad(x, [kernel_size // 2 for kernel_size in reversed(window) for _ in range(2)], value=-math.inf)
    maximum = None
    for tap in itertools.product(*map(range, window)):
        value = padded[(..., *(slice(offset, offset + size) for offset, size in zip(tap, sizes)))] + heights[tap]
        maximum = value if maximum is None else torch.maximum(maximum, value)
    return maximum


def dilate_separably(x, heights):
    """For a flat box."""
    rows, columns = heights.shape
    return max_pool2d(max_pool2d(x, (1, columns), 1, (0, columns // 2)), (rows, 1), 1, (rows // 2, 0))


def dilate_with_kornia(x, heights, is_flat=False):
    from kornia.morphology import dilation

    if is_flat:
        return dilation(x, (heights == 0).to(x.dtype))
    return dilation(x, torch.ones_like(heights), heights.flip(0, 1))


def dilate_with_serron(x, heights):
    import serron

    return serron.dilation(x, heights, border=serron.BorderMode.CONSTANT)


def _view_in_cupy(x, window):
    """`x` without its batch and channel axes where they have size 1, and `window` with the same rank."""
    import cupy

    x = x.detach().squeeze(0, 1)
    return cupy.from_dlpack(x), cupy.from_dlpack(window.detach()[(None,) * (x.ndim - window.ndim)])


def dilate_with_cupy(x, heights, element="heights"):
    """`element` is "heights", "footprint" or "box". The last two must be flat and symmetric."""
    from cupyx.scipy.ndimage import grey_dilation

    image, window = _view_in_cupy(x, heights.flip(*range(heights.ndim)) if element == "heights" else heights == 0)
    options = {"heights": {"structure": window}, "footprint": {"footprint": window}, "box": {"size": window.shape}}
    y = grey_dilation(image, **options[element], mode="constant", cval=torch.finfo(x.dtype).min / 2)
    return torch.from_dlpack(y).reshape(x.shape)


def dilate_with_cucim(x, heights):
    """For a flat element."""
    from cucim.skimage.morphology import dilation

    return torch.from_dlpack(dilation(*_view_in_cupy(x, heights == 0), mode="ignore")).reshape(x.shape)


def reconstruct_with_cucim(marker, mask):
    """For one image, with the default 3×3 box."""
    import cupy
    from cucim.skimage.morphology import reconstruction

    return torch.from_dlpack(reconstruction(cupy.from_dlpack(marker[0, 0]), cupy.from_dlpack(mask[0, 0])))[None, None]


def reconstruct_with_serron(marker, mask):
    import serron

    return serron.reconstruction_by_dilation(marker, mask, marker.new_zeros(3, 3))


def convolve_with_moments(features, positions, neighbors, theta, beta):
    factors = pad(positions[neighbors] - positions[:, None], (1, 0), value=1).to(features.dtype)
    moments = (factors[..., None] * features[neighbors][:, :, None]).sum(1)
    return moments.flatten(1) @ torch.cat([beta[None], theta]).flatten(0, 1)


@compile_lazily
def _compute_squared_distances(queries, positions):
    return (queries[:, None] - positions).square().sum(2)


def search_brute_force(positions, k):
    """Like the other searches, it returns the distances."""
    parts = (
        _compute_squared_distances(part, positions).topk(k, largest=False).values for part in positions.split(5000)
    )
    return torch.cat(list(parts)).sqrt()


def search_with_jztree(positions, k):
    import jax
    from jztree.knn import knn

    distances, _ = jax.block_until_ready(knn.jit(jax.dlpack.from_dlpack(positions), k=k))
    return torch.from_dlpack(distances)


@functools.cache
def _make_cupy_knn_index(k):
    """Preparing the index compiles its kernel, so that is not timed. Building the tree is."""
    from cupy_knn import LBVHIndex

    index = LBVHIndex(leaf_size=32, compact=True, shrink_to_fit=True, sort_queries=True)
    index.prepare_knn_default(k)
    return index


def search_with_cupy_knn(positions, k):
    import cupy

    index, points = _make_cupy_knn_index(k), cupy.from_dlpack(positions)
    index.build(points)
    return torch.from_dlpack(index.query_knn(points)[1]).sqrt()


@compile_lazily
def _select_next_sample(positions, min_distances, index):
    min_distances = torch.minimum(min_distances, (positions - positions[index]).square().sum(1))
    return min_distances, min_distances.argmax(0, keepdim=True)


def sample_iteratively(positions, sample_count):
    min_distances = positions.new_full(positions.shape[:1], math.inf)
    indices = [positions.new_zeros(1, dtype=torch.int64)]
    while len(indices) < sample_count:
        min_distances, index = _select_next_sample(positions, min_distances, indices[-1])
        indices.append(index)
    return torch.cat(indices)


def sample_with_torch_fps(positions, sample_count):
    from torch_fps import farthest_point_sampling

    mask = positions.new_ones((1, len(positions)), dtype=torch.bool)
    return farthest_point_sampling(positions[None], mask, sample_count, random_start=False, validate=False)[0]


def sample_with_quickfps(positions, sample_count):
    import torch_quickfps

    return torch_quickfps.sample_idx(positions[None], sample_count, start_idx=0)[0]
