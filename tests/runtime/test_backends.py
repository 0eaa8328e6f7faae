import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import vicinal as vc
from tests.support.arrays import make_normal
from tests.support.processes import start_python, wait_for_output
from vicinal.ops.pooling import AVG_POOL, Pooling
from vicinal.ops.window import parse_window
from vicinal.runtime import device, registry

X, FILTER = make_normal(4, 4, 1), make_normal(2, 2, 1, 1)


@pytest.fixture(autouse=True)
def register_constant_backend(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    for op, value in (("conv", 7), ("conv_backprop_input", 9)):
        vc.register_kernel(op, "constant")(lambda plan, *arrays, value=value: arrays[-1].fill(value))


def is_constant():
    return bool((vc.conv2d(X, FILTER) == 7).all())


def test_kernel_table_lists_every_kernel():
    assert vc.available_backends()[:2] == ["cpu", "reference"] and vc.available_backends()[-1] == "constant"
    table = vc.kernel_table()
    assert "constant" in table["conv"] and "constant" not in table["dilation"]
    assert all(backends[:2] == ["cpu", "reference"] for backends in table.values())


def test_a_kernel_can_be_replaced():
    vc.register_kernel("conv", "cpu")(lambda plan, x, filter, bias, y: y.fill(7))
    assert is_constant()


def test_selection_is_local_to_a_thread_or_task():
    async def select_backend(name):
        with vc.use_backend(name):
            await asyncio.sleep(0)
            return is_constant()

    async def run_both():
        return await asyncio.gather(select_backend("constant"), select_backend("cpu"))

    assert asyncio.run(run_both()) == [True, False]
    with vc.use_backend("constant"), ThreadPoolExecutor(1) as executor:
        assert is_constant() and not executor.submit(is_constant).result()
    assert not is_constant()


def test_backward_pass_uses_the_forward_back_end():
    def convolve(x):
        with vc.use_backend("constant"):
            return vc.conv2d(x, FILTER)

    leaf = torch.tensor(X, requires_grad=True)
    convolve(leaf).sum().backward()
    assert (leaf.grad == 9).all() and np.all(vc.grad(convolve)(X) == 9)


def test_missing_kernel_raises():
    with (
        vc.use_backend("constant"),
        pytest.raises(NotImplementedError, match="'constant' has no kernel for 'dilation'"),
    ):
        vc.dilation2d(X, FILTER[..., 0])
    with pytest.raises(ValueError, match="no back end 'gpu'"), vc.use_backend("gpu"):
        pass
    with pytest.raises(ValueError, match="no op 'sum'"):
        vc.register_kernel("sum", "cpu")


def test_unsupported_call_reports_the_kernel_reason():
    @vc.register_kernel("conv", "constant")
    def reject_call(plan, *arrays):
        raise NotImplementedError("the window is even")

    with vc.use_backend("constant"):
        with pytest.raises(
            NotImplementedError, match="'constant' does not support this call of 'conv': the window is even"
        ):
            is_constant()
        with vc.use_backend(None):
            assert not is_constant()


def test_unsupported_device_raises(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    vc.register_kernel("conv", "triton")(lambda plan, *tensors: None)
    for x in (X, torch.tensor(X)):
        with vc.use_backend("triton"), pytest.raises(NotImplementedError, match="needs CUDA tensors"):
            vc.conv2d(x, FILTER)
    with pytest.raises(NotImplementedError, match="'cpu' does not support arrays on meta"):
        device.run(
            AVG_POOL,
            Pooling(parse_window(2, 1, 0, 1, None), (1, 1), X.shape),
            "cpu",
            [torch.ones(X.shape, device="meta")],
        )


def test_listing_back_ends_and_calling_import_no_framework():
    code = """
import sys, vicinal as vc
vc.available_backends(), vc.max_pool1d([1.0, 2.0], 2)
print(sorted({"torch", "triton", "jax", "tensorflow"} & set(sys.modules)))
"""
    assert wait_for_output(start_python(code)) == "[]"


@pytest.fixture
def restore_backends(monkeypatch):
    monkeypatch.setattr(registry, "_backends", registry._backends.copy())


def test_a_declared_back_end_gets_tensors_on_its_devices(restore_backends):
    received = []

    def record_device(plan, x, y):
        received.append((type(x), x.device.type))
        y.fill_(3)

    kernels = {"avg_pool": record_device}
    vc.register_backend(vc.Backend("accelerator", "torch", ("meta", "cpu"), load_kernels=lambda: kernels))
    assert vc.kernel_table()["avg_pool"][-1] == "accelerator"
    with vc.use_backend("accelerator"):
        assert (vc.avg_pool2d(X, 2) == 3).all()
        assert (vc.avg_pool2d(torch.tensor(X), 2, data_format="NHWC") == 3).all()
    attrs = Pooling(parse_window(2, 1, 0, 1, None), (1, 1), X.shape)
    device.run(AVG_POOL, attrs, "accelerator", [torch.ones(X.shape, device="meta")])
    assert received == [(torch.Tensor, "cpu"), (torch.Tensor, "cpu"), (torch.Tensor, "meta")]


def test_a_declared_back_end_rejects_other_devices(restore_backends):
    vc.register_backend(vc.Backend("gpu", "torch", ("cuda",), device_hint="call .cuda()"))
    vc.register_kernel("conv", "gpu")(lambda plan, *tensors: None)
    for x in (X, torch.tensor(X)):
        with vc.use_backend("gpu"), pytest.raises(NotImplementedError, match=r"arrays on cpu; call \.cuda"):
            vc.conv2d(x, FILTER)


def test_an_unavailable_back_end_gives_its_reason(restore_backends):
    vc.register_backend(vc.Backend("absent", get_unavailable_reason=lambda: "it needs a driver"))
    assert "absent" not in vc.available_backends()
    with pytest.raises(ValueError, match="since it needs a driver"), vc.use_backend("absent"):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "cpu"}, "is built in"),
        ({"name": "a", "array_kind": "cupy"}, "array_kind is 'cupy'"),
        ({"name": "a", "devices": ("cuda",)}, "needs array_kind='torch'"),
        ({"name": "a", "array_kind": "torch", "devices": "cuda"}, "must be a collection"),
    ],
)
def test_an_invalid_back_end_is_rejected(options, message, restore_backends):
    with pytest.raises((TypeError, ValueError), match=message):
        vc.register_backend(vc.Backend(**options))
