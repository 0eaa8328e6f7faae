"""Eager PyTorch calls: meta tensors, autocast, FLOP counts, distributed training and forks."""

import json
import runpy
import sys

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import vicinal as vc
import vicinal.nn
from tests.support.arrays import make_normal
from tests.support.assertions import assert_close
from tests.support.differentiable_cases import CASES, CROSS, FIRST, LAST, NEIGHBORS, make_arguments
from tests.support.processes import ROOT, start_python, wait_for_output
from tests.support.torch_cases import (
    compute_value_and_gradients,
    make_tensors,
    reset_torch,  # noqa: F401
)
from vicinal.runtime import registry

parametrize_cases = pytest.mark.parametrize("name", CASES)
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "error:Dynamo")


@parametrize_cases
def test_meta_tensors(name):
    f, arrays = CASES[name][0], make_arguments(name)
    for result, expected in zip(
        compute_value_and_gradients(f, *make_tensors(arrays, device="meta", requires_grad=True)), (f(*arrays), *arrays)
    ):
        assert result.is_meta and result.shape == expected.shape


def test_autocast_downcasts_convolutions_but_not_positions():
    x, filter, heights = make_tensors(
        [make_normal(5, 5, 2), make_normal(3, 3, 2, 2), make_normal(3, 3, 2)], requires_grad=True
    )
    layer, positions = vicinal.nn.FlexConv(2, 3), torch.tensor(make_normal(5, 3) + 1000)
    cloud = x[0], positions, torch.tensor(NEIGHBORS), positions[:4]
    with torch.autocast("cpu", torch.bfloat16):
        y, flex_output = vc.conv2d(x, filter, activation="elu"), layer(*cloud)
        assert y.dtype == flex_output.dtype == vc.dilation2d(y, heights).dtype == torch.bfloat16
        assert vc.dilation2d(x, heights).dtype == vc.knn(positions, 2)[1].dtype == torch.float32
        assert vc.conv2d(x.double(), filter).dtype == torch.float64
    assert_close(flex_output.detach().float(), layer(*cloud).detach(), 0.02)
    gradients = [torch.autograd.grad(y.sum(), filter)[0] for y in (y, vc.conv2d(x, filter, activation="elu"))]
    assert gradients[0].dtype == torch.float32
    assert_close(*gradients, 0.02)


def test_half_floats_reach_tensor_kernels_unconverted(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    x, recorded = torch.ones(1, 4, 4, 2, dtype=torch.bfloat16), []
    vc.register_kernel("avg_pool", "torch")(lambda plan, x, y: recorded.extend([x.data_ptr(), y.dtype]))
    with vc.use_backend("torch"):
        vc.avg_pool2d(x, 2, **LAST)
    assert recorded == [x.data_ptr(), torch.bfloat16]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "uint16", "int32", "uint64"])
def test_differences_saturate(dtype):
    x = np.random.default_rng(0).integers(0, 2**64, (9, 9), np.uint64)
    x = x % 2 == 0 if dtype == "bool" else x.astype(dtype)
    for element in (CROSS, np.array([[True, False, False]])):
        actual = vc.morphological_gradient(torch.tensor(x), element)
        np.testing.assert_array_equal(actual, vc.morphological_gradient(x, element))


def test_example_reduces_its_loss():
    before, after = runpy.run_path(ROOT / "examples/pytorch_denoiser.py")["main"]()
    assert after < 0.8 * before


def test_two_rank_training_matches_a_single_process(tmp_path):
    example = ROOT / "examples/pytorch_distributed.py"
    code = f"""
import os, runpy, warnings; warnings.simplefilter("ignore")
main = runpy.run_path({str(example)!r})["main"]
print(main(init_method={(tmp_path / "store").as_uri()!r}, rank=int(os.environ["RANK"]), world_size=2)[0].tolist())
"""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    ranks = [start_python(code, RANK=rank, GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1") for rank in "01"]
    expected, losses = runpy.run_path(example)["train"](lambda model: model, slice(None))
    assert losses[-1] < losses[0] / 2
    for rank in ranks:
        assert_close(json.loads(wait_for_output(rank).splitlines()[-1]), expected, 1e-6)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_convolution_flop_counts_match_pytorch(is_transposed):
    def count_flops(convolve):
        with FlopCounterMode(display=False) as counter:
            convolve().sum().backward()
        return counter.get_total_flops()

    x, weight = make_tensors([make_normal(2, 4, 7, 6), make_normal(4, 4, 3, 2)], requires_grad=True)
    vicinal_conv, torch_conv = (
        (vc.conv2d_transpose, torch.conv_transpose2d) if is_transposed else (vc.conv2d, torch.conv2d)
    )
    actual = count_flops(lambda: vicinal_conv(x, weight.permute(2, 3, 1, 0), strides=2, padding=1, **FIRST))
    assert actual == count_flops(lambda: torch_conv(x, weight, None, 2, 1)) > 0


def test_missing_private_interface_names_the_versions():
    code = "import torch; del torch._C._storage_Use_Count; import vicinal.nn"
    message = start_python(code).communicate()[1].splitlines()[-1]
    assert f"torch {torch.__version__} does not have; vicinal is tested with torch 2.10 to 2.14" in message


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("imports_before_fork", [False, True])
def test_fork_is_detected_where_the_process_flags_are_zero(imports_before_fork):
    code = f"""
import os, pathlib, signal, warnings, torch
warnings.simplefilter("ignore")
read_bytes = pathlib.Path.read_bytes
stat = b"1 (python) R 0 0 0 0 0 0 0"
pathlib.Path.read_bytes = lambda path: stat if str(path) == "/proc/self/stat" else read_bytes(path)

def call_operator():
    import vicinal
    from vicinal.frameworks.torch.openmp import get_pool
    vicinal.max_pool2d(x, 2, data_format="NHWC")
    print("thread pool" if get_pool(2).openmp_table == 0 else "OpenMP", flush=True)

torch.set_num_threads(2)
x = torch.ones(4, 64, 64, 32).sin()
if {imports_before_fork}:
    call_operator()
if os.fork() == 0:
    signal.alarm(120)
    call_operator()
    os._exit(0)
os.wait()
call_operator()
"""
    expected = ["OpenMP"] * imports_before_fork + ["thread pool", "OpenMP"]
    assert wait_for_output(start_python(code)).splitlines() == expected


def test_max_pooling_takes_bfloat16_without_numpy_support_for_it():
    code = "import torch, vicinal; print(vicinal.max_pool2d(torch.eye(2, dtype=torch.bfloat16), 2).tolist())"
    assert wait_for_output(start_python(code)) == "[[1.0]]"
