"""The memory that the PyTorch adapter shares with NumPy."""

import sys

import numpy as np
import pytest
import torch

import vicinal as vc
from tests.support.arrays import make_normal
from tests.support.differentiable_cases import CASES, LAST, NEIGHBORS, make_arguments
from tests.support.processes import start_python, wait_for_output
from vicinal.frameworks.torch import memory

OPERAND_CALLS = {
    **{name: (function, make_arguments(name)) for name, (function, shapes) in CASES.items() if len(shapes) > 1},
    "prelu": (
        lambda x, filter, alpha: vc.conv1d(x, filter, activation="prelu", alpha=alpha),
        [make_normal(6, 2), make_normal(2, 2, 3), make_normal(3)],
    ),
    "footprint": (
        lambda x, heights, footprint: vc.opening(x, heights, footprint=footprint, **LAST),
        [make_normal(5, 5, 2), make_normal(3, 3, 2), vc.diamond(1)],
    ),
    "neighbors": (
        vc.flex_conv,
        [make_normal(4, 3), make_normal(4, 2), NEIGHBORS % 4, make_normal(2, 3, 2), make_normal(3, 2)],
    ),
}
del OPERAND_CALLS["reconstruction"]  # its case multiplies the operands outside vicinal


@pytest.mark.parametrize("name", OPERAND_CALLS)
def test_numpy_operands_may_change_before_the_backward_pass(name):
    function, arrays = OPERAND_CALLS[name]

    def compute_gradient(index, overwrites_arrays):
        operands = [array.copy() for array in arrays]
        tensor = torch.tensor(operands.pop(index), requires_grad=True)
        y = function(*operands[:index], tensor, *operands[index:])
        for array in operands if overwrites_arrays else ():
            array.fill(0)
        return torch.autograd.grad(y.sin().sum(), tensor)

    for index in (index for index, array in enumerate(arrays) if array.dtype.kind == "f"):
        torch.testing.assert_close(compute_gradient(index, True), compute_gradient(index, False), atol=0, rtol=0)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_numpy_operand_of_compiled_code_may_change_before_the_backward_pass(backend):
    x, filter = torch.ones(3, 1, requires_grad=True), np.ones((1, 1, 1), np.float32)
    y = torch.compile(lambda x, filter: vc.conv1d(x, filter), backend=backend, fullgraph=True)(x, filter)
    filter.fill(5)
    assert torch.autograd.grad(y, x, torch.ones(3, 1))[0].tolist() == [[1]] * 3
    torch.compiler.reset()


def test_numpy_operand_may_change_before_a_vjp():
    filter = np.ones((1, 1, 1), np.float32)
    y, compute_vjp = torch.func.vjp(lambda x: vc.conv1d(x, filter), torch.ones(3, 1))
    filter.fill(5)
    assert compute_vjp(y)[0].tolist() == [[1]] * 3


def test_numpy_operands_are_not_copied_without_a_gradient(monkeypatch):
    monkeypatch.setattr(vc.runtime.registry, "_registered", {})
    x, filter, is_shared = make_normal(4, 2), torch.ones(1, 2, 2), []
    vc.register_kernel("conv", "cpu")(lambda plan, input, *rest: is_shared.append(np.shares_memory(input, x)))
    vc.conv1d(x, filter)
    with torch.no_grad():
        vc.conv1d(x, filter.requires_grad_())
    assert is_shared == [True, True]


@pytest.mark.parametrize("name", CASES)
def test_operands_results_and_gradients_stay_resizable(name):
    inputs = [torch.tensor(array, requires_grad=True) for array in make_arguments(name)]
    y = CASES[name][0](*inputs)
    grad_output = torch.ones_like(y)
    for tensor in (*inputs, y, grad_output, *torch.autograd.grad(y, inputs, grad_output)):
        assert tensor.untyped_storage().resizable()


def test_indices_stay_resizable():
    points, batch = torch.randn(9, 3), torch.arange(9) // 5
    neighbors, distances = vc.knn(points, 3, batch=batch)
    samples = vc.farthest_point_sample(points, 2, batch=batch), vc.voxel_sample(points, 1.0, batch=batch)
    random_indices = vc.idiss_sample(points, neighbors, 2, batch=batch)
    for tensor in (points, batch, neighbors, distances, *samples, random_indices):
        assert tensor.untyped_storage().resizable()


def compute_large_result(value):
    return vc.max_pool2d(torch.full((200, 200), float(value)), 1)


def test_large_result_is_resizable_and_its_memory_is_reused():
    y = compute_large_result(1)
    assert y.untyped_storage().nbytes() == y.nbytes and y.resize_(300, 200)[:200].eq(1).all()
    del y
    storage_id = id(compute_large_result(2).untyped_storage())
    assert id(compute_large_result(3).untyped_storage()) == storage_id


@pytest.mark.parametrize(
    ("retain", "read"),
    [
        (lambda y: y[5], lambda row: row[0]),
        (lambda y: y.numpy(), lambda array: array[0, 0]),
        (lambda y: y.untyped_storage(), lambda storage: torch.empty(0).set_(storage)[0]),
        (lambda y: y.__dlpack__(), lambda capsule: torch.from_dlpack(capsule)[0, 0]),
        (lambda y: y * torch.ones((), requires_grad=True), lambda product: product.grad_fn._saved_self[0, 0]),
    ],
    ids=["view", "array", "storage", "dlpack", "saved tensor"],
)
def test_referenced_memory_is_not_reused(retain, read):
    reference = retain(compute_large_result(1))
    compute_large_result(2)
    assert read(reference) == 1


@pytest.mark.parametrize(
    "modify", [lambda y: y.numpy(), lambda y: y.untyped_storage().resize_(0), torch.Tensor.share_memory_]
)
def test_modified_storage_is_not_reused(modify):
    modify(compute_large_result(1))
    storage = compute_large_result(2).untyped_storage()
    assert storage.resizable() and not storage.is_shared() and storage.nbytes() == 160_000


def test_pool_size_is_bounded():
    pool = memory._StoragePool()
    for megabytes in (*range(1, 30), 200):
        pool.acquire_buffer(megabytes << 20, torch.float32)
    assert 0 < sum(entry.storage.nbytes() for entry in pool._entries) <= 128 << 20


def test_empty_batch_has_empty_results_and_gradients():
    x = torch.ones(0, 4, 4, 2, requires_grad=True)
    y = vc.max_pool2d(x, 2, **LAST)
    assert y.shape == (0, 2, 2, 2) and torch.autograd.grad(y.sum(), x)[0].shape == x.shape


def test_negated_views_and_zero_tensors_are_read_by_value():
    x = torch.randn(4, 4, dtype=torch.complex64).conj().imag
    assert x.is_neg() and torch.equal(vc.max_pool2d(x, 1), x)
    x = torch.ones(4, 4, requires_grad=True)
    assert torch.autograd.grad(vc.avg_pool2d(x, 2).sgn().sum(), x)[0].eq(0).all()


def test_fully_shard_step_matches_an_unsharded_one(tmp_path):
    code = f"""
import copy, os, warnings; warnings.simplefilter("ignore")
import torch, torch.distributed as dist, vicinal.nn
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo", {(tmp_path / "store").as_uri()!r}, rank=int(os.environ["RANK"]), world_size=2)
torch.manual_seed(0)
plain = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), vicinal.nn.Dilation2d(4, 3), torch.nn.ConvTranspose2d(4, 2, 2))
sharded, x = vicinal.nn.accelerate(copy.deepcopy(plain)), torch.randn(2, 2, 8, 8)
for module in (*sharded, sharded):
    fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
for model in (plain, sharded):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
torch.testing.assert_close([weight.full_tensor() for weight in sharded.parameters()], list(plain.parameters()))
print("equal")
dist.destroy_process_group()
"""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    ranks = [start_python(code, RANK=rank, GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1") for rank in "01"]
    assert [wait_for_output(rank).splitlines()[-1] for rank in ranks] == ["equal", "equal"]
