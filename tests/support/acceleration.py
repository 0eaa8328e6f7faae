"""The model, input and comparison that the tests of `accelerate` share."""

import torch
from hypothesis import strategies as st
from torch import nn

CHANNELS_LAST_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def make_model():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.ConvTranspose2d(8, 2, 2, 2)
    return nn.Sequential(*layers).eval()


def make_input():
    return torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(1))


def draw_tensor(draw, shape, dtype):
    """Contiguous, channels last, permuted, sliced or expanded."""
    kind, rank = draw(st.sampled_from(["contiguous", "channels last", "permuted", "sliced", "expanded"])), len(shape)
    if kind == "expanded":
        return torch.randn(shape[-1], dtype=dtype).expand(shape)
    if kind == "contiguous" or (kind == "channels last" and rank in CHANNELS_LAST_FORMATS):
        memory_format = torch.contiguous_format if kind == "contiguous" else CHANNELS_LAST_FORMATS[rank]
        return torch.randn(shape, dtype=dtype).to(memory_format=memory_format)
    axes = draw(st.just([0, *range(2, rank), 1]) | st.just([*range(1, rank), 0]) | st.permutations(range(rank)))
    stride = 2 if kind == "sliced" else 1
    storage = torch.randn([stride * shape[axis] for axis in axes], dtype=dtype)
    return storage.permute([axes.index(axis) for axis in range(rank)])[(slice(None, None, stride),) * rank]


def compute_gradients(model, x, call=None):
    x = x.detach().requires_grad_()
    y = (model if call is None else call)(x)
    return y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])


def assert_same_tensors(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_stride=True)
