"""Flat morphology against OpenCV, SciPy, scikit-image, kornia and PyTorch's max pooling."""

import cv2
import kornia.morphology
import numpy as np
import skimage
import torch
from scipy import ndimage

import vicinal as vc
from benchmarks.harness import RNG, BenchmarkCase, format_shape, make_random_array

BOXES = [((2048, 2048), size) for size in (3, 7, 15, 51, 151)] + [
    ((1081, 1917, 3), 5),
    ((487, 653), 9),
    ((3001, 777), 25),
]
DISKS = [((2048, 2048), radius) for radius in (5, 7, 25)] + [((1081, 1917, 3), 11), ((487, 653), 6), ((777, 1301), 30)]
BALLS = [((128, 128, 128), 2), ((41, 203, 177), 3), ((64, 99, 131), 5), ((48, 50, 61), 10)]
BOXES_WITH_GRADIENT = [((8, 64, 56, 56), 3), ((4, 3, 257, 255), 5), ((2, 19, 83, 121), 9), ((2, 3, 256, 256), 21)]
BOXES_WITH_GRADIENT += [((1, 1, 301, 417), 45), ((1, 3, 200, 200), 99)]
_MAX_UNFOLDED_ELEMENTS = 1 << 26  # above this, kornia is much slower and may run out of memory


def _make_calls(function, *arrays):
    tensors = [torch.tensor(array) for array in arrays]
    return {"numpy": lambda: function(*arrays), "torch": lambda: function(*tensors)}


def _make_image(shape, dtype):
    return RNG.integers(0, 256, shape, np.uint8) if dtype == "uint8" else make_random_array(*shape)


def _describe_array(x):
    return f"{format_shape(x.shape)} {x.dtype}"


def generate_cases():
    for dtype in ("uint8", "float32"):
        for shape, size in BOXES:
            yield _make_opencv_case("boxes", f"k={size}", _make_image(shape, dtype), vc.box(size, size))
        for shape, radius in DISKS:
            yield _make_opencv_case("disks", f"r={radius}", _make_image(shape, dtype), vc.disk(radius))
        for shape, radius in BALLS:
            yield _make_ball_case(_make_image(shape, dtype), radius)
    yield from _generate_reconstruction_cases()
    for shape, size in BOXES_WITH_GRADIENT:
        yield _make_gradient_case(make_random_array(*shape), size)


def _make_opencv_case(group, label, x, footprint):
    ours, element = (
        _make_calls(lambda x: vc.dilation2d(x, footprint, data_format="NHWC"), x),
        footprint.astype(np.uint8),
    )
    return BenchmarkCase(
        f"{group}, {x.dtype}",
        f"{_describe_array(x)} {label}",
        ours,
        {"opencv": lambda: cv2.dilate(x, element)},
        0,
        group,
    )


def _make_ball_case(x, radius):
    ball = vc.ball(radius)
    peers = {"scipy": lambda: ndimage.grey_dilation(x, footprint=ball, mode="constant", cval=x.min())}
    return BenchmarkCase(
        "balls", f"{_describe_array(x)} r={radius}", _make_calls(lambda x: vc.dilation3d(x, ball), x), peers, 0
    )


def _generate_reconstruction_cases():
    camera, stars = skimage.data.camera(), skimage.color.rgb2gray(skimage.data.hubble_deep_field()).astype(np.float32)
    noise, blobs = make_random_array(701, 903), ndimage.gaussian_filter(make_random_array(60, 101, 97), 2)
    for x in (camera, stars, noise, blobs):
        footprint, border = np.ones((3,) * x.ndim, bool), x.copy()
        border[(slice(1, -1),) * x.ndim] = x.max()
        domes = np.maximum(x, x.min() + (height := (x.std() / 2).astype(x.dtype))) - height
        for label, marker, method in (("domes", np.minimum(domes, x), "dilation"), ("holes", border, "erosion")):
            ours = _make_calls(
                lambda *arrays, a=footprint, b=method: vc.reconstruction(*arrays, a, method=b), marker, x
            )
            peers = {"skimage": lambda a=(marker, x, method, footprint): skimage.morphology.reconstruction(*a)}
            yield BenchmarkCase("reconstruction", f"{_describe_array(x)} {label}", ours, peers, 0)


def _make_gradient_case(x, size):
    dy, box = make_random_array(*x.shape), vc.box(size, size)

    def make_gradient_call(function, memory_format=torch.contiguous_format):
        leaf, cotangent = (torch.tensor(array).contiguous(memory_format=memory_format) for array in (x, dy))
        leaf.requires_grad_()
        return lambda: torch.autograd.grad(function(leaf), leaf, cotangent)

    def dilate(x):
        return vc.dilation2d(x, box, data_format="NCHW")

    def pool(x):
        return torch.nn.functional.max_pool2d(x, size, 1, size // 2)

    peers = {
        "max_pool2d": make_gradient_call(pool),
        "max_pool2d, channels last": make_gradient_call(pool, torch.channels_last),
    }
    if x.size * size**2 <= _MAX_UNFOLDED_ELEMENTS:
        peers["kornia"] = make_gradient_call(lambda x: kornia.morphology.dilation(x, torch.ones(size, size)))
    best_format = torch.channels_last if x.shape[1] >= 16 else torch.contiguous_format
    arrays = [torch.tensor(array).contiguous(memory_format=best_format).numpy() for array in (x, dy)]
    ours = {"numpy": lambda: vc.grad(dilate)(*arrays), "torch": make_gradient_call(dilate, best_format)}
    return BenchmarkCase("flat with gradient", f"{_describe_array(x)} k={size}", ours, peers, 1e-3)
