"""Accelerated models under `torch.compile` and `torch.export`."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import vicinal.nn
from tests.support.acceleration import assert_same_tensors, compute_gradients, make_input, make_model
from vicinal.nn import accelerate

# PyTorch deprecates several of the tools under test.
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("reset_compiler")]


def export_and_reload(model, strict):
    dimensions = [{0: torch.export.Dim("batch"), 2: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(model, (torch.ones(3, 3, 5, 8),), dynamic_shapes=dimensions, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


COMPILERS = {
    "aot_eager": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True),
    "inductor": lambda model: torch.compile(model, fullgraph=True),
    "each layer": lambda model: [layer.compile(backend="eager", fullgraph=True) for layer in model[::3]] and model,
    "export": lambda model: export_and_reload(model, False),
    "strict export": lambda model: export_and_reload(model, True),
}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", COMPILERS)
def test_compiled_and_exported_models_keep_the_kernels(name, memory_format, kernel_calls):
    def make_convolutions():
        model = make_model().to(memory_format=memory_format)
        model[1], model[2] = nn.Identity(), nn.Identity()  # so that Inductor needs no C++ compiler
        return model

    model, x = COMPILERS[name](accelerate(make_convolutions())), make_input()
    expected = compute_gradients(make_convolutions(), x)
    assert_same_tensors(compute_gradients(model, x), expected)
    assert kernel_calls[:2] == ["conv", "conv_backprop_input"] and len(kernel_calls) in (2, 6)
    kernel_calls.clear()
    assert_same_tensors(compute_gradients(model, x), expected)
    assert len(kernel_calls) == 6
    with torch.inference_mode():
        assert_same_tensors(model(x), expected[0])
    assert len(kernel_calls) == 8


@pytest.mark.parametrize("name", ["aot_eager", "export"])
@pytest.mark.parametrize("dims", [1, 3])
def test_other_ranks_compile_and_pooling_stays_in_pytorch(name, dims, kernel_calls):
    conv, max_pool, avg_pool, transposed = (
        getattr(nn, f"{prefix}{dims}d") for prefix in ("Conv", "MaxPool", "AvgPool", "ConvTranspose")
    )
    model = nn.Sequential(conv(3, 4, 2, padding="same"), max_pool(2), transposed(4, 2, 2, 2), avg_pool(2))
    x = torch.randn(2, 3, *[6] * dims)
    expected = compute_gradients(model, x)
    accelerate(model)
    compiled = torch.export.export(model, (x,)).module() if name == "export" else COMPILERS[name](model)
    assert_same_tensors(compute_gradients(compiled, x), expected)
    assert len(kernel_calls) == 6 and all(op.startswith("conv") for op in kernel_calls)


@pytest.mark.parametrize(
    "call_model",
    [
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        lambda model, x: torch.cond(x.sum() > 0, lambda x: model(x), lambda x: -model(x), (x,)),
    ],
    ids=["checkpoint", "cond"],
)
def test_layers_compile_inside_higher_order_operators(call_model, kernel_calls):
    layers = nn.Conv2d(3, 4, 3), vicinal.nn.Conv2d(4, 4, 3), vicinal.nn.ConvTranspose2d(4, 2, 2)
    model, x = accelerate(nn.Sequential(*layers)), make_input().abs()
    compiled = torch.compile(lambda x: call_model(model, x), backend="aot_eager", fullgraph=True)
    actual = compute_gradients(model, x, compiled)
    assert kernel_calls
    assert_same_tensors(actual, compute_gradients(model, x))


def test_one_compiled_function_distinguishes_models(kernel_calls):
    compiled, x = torch.compile(lambda layer, x: layer(x), backend="eager", fullgraph=True), make_input()
    for is_accelerated in (False, True, True, False):
        layer = accelerate(nn.Conv2d(3, 4, 3)) if is_accelerated else nn.Conv2d(3, 4, 3)
        kernel_calls.clear()
        torch.testing.assert_close(compiled(layer, x), F.conv2d(x, layer.weight, layer.bias))
        assert len(kernel_calls) == is_accelerated


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_keeps_the_parameter_names(strict):
    program = torch.export.export(accelerate(make_model()), (make_input(),), strict=strict)
    assert set(program.graph_signature.parameters) == set(dict(make_model().named_parameters()))
    assert set(program.state_dict) == set(make_model().state_dict()) and not program.constants
    torch.testing.assert_close(torch.export.unflatten(program)(make_input()), make_model()(make_input()))


def test_graph_break_in_a_hook(kernel_calls):
    model = accelerate(make_model())
    model[0].register_forward_pre_hook(lambda layer, inputs: torch._dynamo.graph_break())
    assert_same_tensors(torch.compile(model, backend="aot_eager")(make_input()), make_model()(make_input()))
    assert len(kernel_calls) == 2


def test_batch_size_that_depends_on_data_is_exported():
    class SelectSamples(nn.Sequential):
        def forward(self, x):
            x = x[x[:, 0, 0, 0] > 0]
            torch._check(x.shape[0] > 0)
            return self[0](x)

    model, x = SelectSamples(make_model()[0]), make_input().abs()
    expected = torch.export.export(model, (x,)).module()(x)
    assert_same_tensors(torch.export.export(accelerate(model), (x,)).module()(x), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_opcheck_passes(transposed):
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((2, 4, 7, 6), (4, 4, 3, 2), (4,))]
    geometry = [2, 1], [1, 0], [1, 2], transposed, [0, 0], 1, [0, 1, 0, 1]
    results = torch.library.opcheck(torch.ops.vicinal.convolution.default, (*tensors, *geometry, ""))
    assert set(results.values()) == {"SUCCESS"}
