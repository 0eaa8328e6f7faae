"""The command runs on a GPU, or at tiny sizes in Triton's interpreter."""

import contextlib

import torch

import vicinal as vc
from vicinal.runtime.triton_support import is_interpreted

IS_INTERPRETED = is_interpreted()
DEVICE = "cpu" if IS_INTERPRETED else "cuda"

torch.backends.cudnn.allow_tf32 = False  # in the workers too


def select_for_mode(on_gpu, interpreted):
    return interpreted if IS_INTERPRETED else on_gpu


@contextlib.contextmanager
def use_gpu_kernels():
    """On a GPU they are the default. The interpreter's CPU tensors need the back end to be selected."""
    with vc.use_backend(select_for_mode(None, "triton")):
        yield


def make_random_tensor(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=DEVICE)
