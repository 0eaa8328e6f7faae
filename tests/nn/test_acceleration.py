"""Accelerated layers against unaccelerated ones: values, strides, copies, edits and errors."""

import copy
import gc
import io
import pickle
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

import vicinal.nn
from tests.support.acceleration import assert_same_tensors, compute_gradients, draw_tensor, make_input, make_model
from tests.support.processes import ROOT
from vicinal.nn import accelerate, restore
from vicinal.nn.redirection import REDIRECTED_FUNCTIONS

pytestmark = pytest.mark.filterwarnings("ignore")  # PyTorch warns about some of the layer arguments


@st.composite
def draw_layer(draw, dims):
    def draw_sizes(min_value, max_value):
        return draw(st.tuples(*[st.integers(min_value, max_value)] * dims))

    groups = draw(st.sampled_from([1, 1, 2, 3]))
    channels = [groups * draw(st.sampled_from([1, 2, 5])) for _ in range(2)]
    options = {"stride": draw_sizes(1, 2), "padding": draw_sizes(0, 2), "dilation": draw_sizes(1, 2), "groups": groups}
    options |= {"kernel_size": draw(st.just(1) | st.just(draw_sizes(1, 4))), "bias": draw(st.booleans())}
    options["dtype"] = draw(st.sampled_from([torch.float32, torch.float64]))
    if draw(st.booleans()):
        options["output_padding"] = draw(st.just(0) | st.just(draw_sizes(0, 1)))
        return getattr(nn, f"ConvTranspose{dims}d")(*channels, **options)
    if draw(st.booleans()):
        options |= {"stride": 1, "padding": draw(st.sampled_from(["same", "same", "valid"]))}
    modes = ["zeros", "zeros", "zeros", "reflect", "replicate", "circular"]
    return getattr(nn, f"Conv{dims}d")(*channels, padding_mode=draw(st.sampled_from(modes)), **options)


@pytest.mark.parametrize("dims", [1, 2, 3])
@settings(max_examples=max(300, settings.default.max_examples))
@given(st.data())
def test_random_layers_match_in_values_strides_and_errors(dims, data):
    layer = data.draw(draw_layer(dims))
    batch = data.draw(st.sampled_from([(1,), (2,), (), (16,), (0,)]))
    sizes = data.draw(st.tuples(*[st.sampled_from([9, 6, 3, 1])] * dims))
    x = draw_tensor(data.draw, (*batch, layer.in_channels, *sizes), layer.weight.dtype).requires_grad_()
    layer.weight = nn.Parameter(draw_tensor(data.draw, layer.weight.shape, layer.weight.dtype))
    accelerated, inputs = accelerate(copy.copy(layer)), [x, *layer.parameters()]
    try:
        expected = layer(x)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            accelerated(x)
        return
    actual, grad_output = accelerated(x), draw_tensor(data.draw, expected.shape, expected.dtype)
    assert_same_tensors(actual, expected, 1e-3)
    with torch.no_grad():
        assert_same_tensors(accelerated(x), expected, 1e-3)
    try:
        expected_gradients = torch.autograd.grad(expected, inputs, grad_output)
    except RuntimeError:  # PyTorch's backward pass rejects some weight strides and output paddings
        assume(False)
    actual_gradients = torch.autograd.grad(actual, inputs, grad_output)
    if (
        layer.weight.dtype == torch.float32
        and max(layer.kernel_size) == 1
        and max(layer.stride) > 1
        and expected.numel()
    ):
        # oneDNN's channels-last weight gradient is intermittently wrong here. PyTorch has other kernels for float64.
        upcast_layer, upcast_x = copy.deepcopy(layer).double(), x.detach().double().requires_grad_()
        upcast_inputs = [upcast_x, *upcast_layer.parameters()]
        upcast_layer.weight.data = upcast_layer.weight.data.flatten().view(layer.weight.shape)
        expected_gradients = torch.autograd.grad(upcast_layer(upcast_x), upcast_inputs, grad_output.double())
        torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-3, rtol=1e-3, check_dtype=False)
        return
    assert_same_tensors(actual_gradients[1:], expected_gradients[1:], 1e-3)
    # PyTorch crops this gradient after an uneven "same", which leaves arbitrary strides on the axes of size 1.
    squeeze = torch.squeeze if layer.padding == "same" else torch.detach
    assert_same_tensors(squeeze(actual_gradients[0]), squeeze(expected_gradients[0]), 1e-3)


@pytest.mark.parametrize("weight_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("input_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: nn.Conv2d(48, 64, 3, padding=1),
        lambda: nn.Conv2d(48, 64, 5, 2, 2),
        lambda: nn.Conv2d(48, 48, 3, padding=1, groups=48),
        lambda: nn.ConvTranspose2d(48, 3, 4, 2, 1),
    ],
    ids=["winograd", "strided", "depthwise", "transposed"],
)
def test_large_layers_match_in_mixed_memory_formats(make_layer, input_format, weight_format):
    layer, x = make_layer().to(memory_format=weight_format), torch.randn(2, 48, 28, 28).to(memory_format=input_format)
    expected = compute_gradients(layer, x)
    assert_same_tensors(compute_gradients(accelerate(layer), x), expected, 1e-3)


def test_uneven_padding_changes_the_pytorch_kernel_and_its_strides():
    """PyTorch uses oneDNN, which returns channels last, if the first four axes have over 20,480 elements."""
    layer = nn.Conv3d(20, 2, 2, padding="same")
    x = torch.randn(1, 20, 32, 32, 2).to(memory_format=torch.channels_last_3d)
    expected = layer(x)
    assert_same_tensors(accelerate(layer)(x), expected)


@pytest.mark.parametrize("layer_class", [nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose3d])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_other_ranks_run_on_the_kernels(layer_class, batch, kernel_calls):
    layer = layer_class(3, 4, 3, padding=1)
    x = torch.randn(*batch, 3, *[5] * len(layer.stride))
    expected = compute_gradients(layer, x)
    assert_same_tensors(compute_gradients(accelerate(layer), x), expected)
    assert sorted(kernel_calls) == ["conv", "conv_backprop_filter", "conv_backprop_input"]


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose", "MaxPool", "AvgPool"])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_repeated_call_enters_no_function_mode(name, dims, monkeypatch):
    layer = getattr(nn, f"{name}{dims}d")(*([2] if "Pool" in name else [3, 4, 2]))
    x = torch.randn(2, 3, *[6] * dims)
    expected = compute_gradients(layer, x)
    for _ in range(3):
        compute_gradients(accelerate(layer), x)
    monkeypatch.delattr(vicinal.nn.acceleration, "call_redirected")
    assert_same_tensors(compute_gradients(layer, x), expected)


@pytest.mark.parametrize(
    ("function", "shapes", "args", "kwargs"),
    [
        (torch.conv1d, [(2, 3, 6), (4, 3, 2)], (None, 2), {}),
        (torch.conv2d, [(2, 3, 6, 6), (4, 3, 2, 2), (4,)], ([1, 2], [1]), {}),
        (torch.conv3d, [(3, 6, 6, 6), (4, 3, 2, 2, 2)], (), {"padding": "same"}),
        (torch.conv_transpose2d, [(2, 3, 6, 6), (3, 4, 2, 2)], (), {"stride": 2, "output_padding": 1}),
        (F.max_pool2d, [(2, 3, 6, 6)], (3, 2), {"ceil_mode": True}),
        (torch.max_pool1d, [(2, 3, 6)], ([2], []), {}),
        (F.avg_pool3d, [(2, 3, 6, 6, 6)], (), {"kernel_size": 2}),
    ],
)
def test_redirected_function_replaces_a_graph_node(function, shapes, args, kwargs, kernel_calls):
    tensors, graph = [torch.randn(shape) for shape in shapes], torch.fx.Graph()
    placeholders = [graph.placeholder(f"tensor{index}") for index in range(len(tensors))]
    graph.output(graph.call_function(REDIRECTED_FUNCTIONS[function], (*placeholders, *args), kwargs))
    module = torch.fx.GraphModule(nn.Module(), graph)
    for _ in range(3):
        assert_same_tensors(module(*tensors), function(*tensors, *args, **kwargs))
    assert module(*[tensor.to("meta") for tensor in tensors]).is_meta and len(kernel_calls) == 3


def test_restore_is_the_inverse_of_accelerate(kernel_calls):
    model, x = make_model().append(nn.MaxPool2d(2)), make_input()
    states, expected = [dict(vars(layer)) for layer in model], model(x)
    assert b"vicinal" in pickle.dumps(accelerate(model))
    assert restore(restore(model)) is model and b"vicinal" not in pickle.dumps(model)
    for layer, state in zip(model, states):
        assert vars(layer) == state and type(layer._parameters) is type(state["_parameters"])
    assert torch.equal(model(x), expected) and not kernel_calls
    with pytest.raises(TypeError, match="restore: model is a dict"):
        restore({})


def test_results_and_gradients_can_be_viewed_flat(kernel_calls):
    layer, x = accelerate(nn.Conv2d(3, 4, 3)), torch.randn(6, 7, 3).permute(2, 0, 1).unsqueeze(0)
    y = layer(x).view(1, -1)
    assert nn.utils.parameters_to_vector(torch.autograd.grad(y.sum(), layer.parameters())).shape == (112,)
    assert kernel_calls == ["conv", "conv_backprop_filter"]


def test_accelerate_keeps_classes_parameters_and_hooks(kernel_calls):
    model, x, hook_inputs = make_model(), make_input(), []
    model[0].register_forward_hook(lambda layer, inputs, y: hook_inputs.append(inputs[0]))
    parameters, description, keys = list(model.parameters()), repr(model), list(model.state_dict())
    assert accelerate(accelerate(model)) is model and type(model[0]) is nn.Conv2d
    model(x), make_model()(x)
    assert kernel_calls == ["conv", "conv_backprop_input"] and hook_inputs[0] is x
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert repr(model) == description and list(model.state_dict()) == keys


def test_layer_is_freed_without_the_garbage_collector():
    layer = accelerate(nn.Conv2d(1, 1, 1))
    reference = weakref.ref(layer)
    gc.disable()
    del layer
    is_freed = reference() is None
    gc.enable()
    assert is_freed


def save_and_load(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def replicate_layer(layer):
    """What `torch.nn.parallel.replicate` does for each GPU."""
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = layer.weight.clone(), layer.bias.clone()
    return replica


@pytest.mark.parametrize(
    "copy_layer", [copy.copy, copy.deepcopy, save_and_load, lambda x: pickle.loads(pickle.dumps(x)), replicate_layer]
)
def test_copy_is_accelerated_and_independent(copy_layer, kernel_calls):
    original, x = accelerate(nn.Conv2d(3, 4, 3)), make_input()
    layer = copy_layer(copy_layer(original))
    layer.stride = 2, 2
    torch.testing.assert_close(layer(x), F.conv2d(x, original.weight, original.bias, 2))
    assert original(x).shape == (2, 4, 6, 6) and kernel_calls == ["conv", "conv"]


def test_model_saved_by_version_0_2_0_loads(kernel_calls):
    model, x, expected = torch.load(ROOT / "tests/data/models/accelerated-0.2.0.pt", weights_only=False)
    torch.testing.assert_close(accelerate(model)(x), expected)
    assert len(kernel_calls) == 4


def convolve_circular(layer, input, weight, bias):
    return F.conv2d(F.pad(input, (1, 1, 1, 1), "circular"), weight, bias=bias)


def double_output(layer, input):
    return 2 * layer._conv_forward(input, layer.weight, layer.bias)


class StandardizedConv2d(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight / self.weight.std(), None, 1, "same")


EDITS = {
    "instance _conv_forward": lambda layer: setattr(layer, "_conv_forward", types.MethodType(convolve_circular, layer)),
    "instance forward": lambda layer: setattr(layer, "forward", types.MethodType(double_output, layer)),
    "class": lambda layer: setattr(layer, "__class__", StandardizedConv2d) or setattr(layer, "bias", None),
    "weight shape": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(8, 3, 1, 2))),
    "integer stride": lambda layer: setattr(layer, "stride", 2),
    "NumPy integers": lambda layer: vars(layer).update(padding=(np.int64(2), np.int32(0)), groups=np.int64(1)),
    "weight_norm": parametrizations.weight_norm,
    "pruning": lambda layer: (
        prune.l1_unstructured(layer, "weight", 0.5) and setattr(layer, "weight", layer.weight.data)
    ),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda layer, inputs: -inputs[0]),
    "backward hook": lambda layer: layer.register_full_backward_hook(lambda layer, dx, dy: (2 * dx[0],)),
}


@pytest.mark.parametrize("name", EDITS)
def test_layer_is_edited_before_or_after_acceleration(name, kernel_calls):
    def edit_model(model):
        EDITS[name](model[0])
        return model

    expected = compute_gradients(edit_model(make_model()), make_input())
    for model in (edit_model(accelerate(make_model())), accelerate(edit_model(make_model()))):
        kernel_calls.clear()
        assert_same_tensors(compute_gradients(copy.deepcopy(model), make_input()), expected)
        assert len(kernel_calls) == 6


@pytest.mark.parametrize("layer_class", [nn.Conv2d, vicinal.nn.Conv2d])
def test_pytorch_class_is_patched_after_acceleration(layer_class, monkeypatch, kernel_calls):
    layer = accelerate(layer_class(1, 1, 3, padding=1, bias=False))
    nn.init.ones_(layer.weight)
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", convolve_circular)
    assert layer(torch.ones(1, 3, 3))[0, 1].tolist() == [9, 9, 9] and kernel_calls == ["conv"]


@pytest.mark.parametrize("layer_class", [nn.Conv2d, nn.ConvTranspose2d, vicinal.nn.Conv2d, vicinal.nn.ConvTranspose2d])
def test_weight_with_other_channel_counts(layer_class, kernel_calls):
    layer, x = accelerate(layer_class(1, 1, 2, bias=False)), make_input()
    layer.weight = nn.Parameter(torch.randn(3, 3, 2, 2))
    torch.testing.assert_close(layer(x), (F.conv_transpose2d if layer.transposed else F.conv2d)(x, layer.weight))
    assert len(kernel_calls) == 1


def test_lazy_layer_is_accelerated(kernel_calls):
    layer = copy.deepcopy(accelerate(nn.LazyConv2d(4, 3)))
    torch.testing.assert_close(layer(make_input()), F.conv2d(make_input(), layer.weight, layer.bias))
    assert kernel_calls == ["conv"]


@pytest.mark.parametrize("layer_class", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        (torch.ones(1, 4, 5, 5), {}),
        (torch.ones(5, 5), {}),
        (torch.ones(1, 1, 2, 5, 5), {}),
        (torch.ones(1, 2, 0, 5), {}),
        (torch.ones(1, 2, 5, 5).double(), {}),
        (torch.ones(1, 2, 5, 5).long(), {}),
        (torch.ones(1, 2, 5, 5).to_sparse(), {}),
        (torch.ones(1, 2, 5, 5).numpy(), {}),
        (None, {}),
        (torch.ones(1, 2, 5, 5).expand(2**45, -1, -1, -1), {}),
        (torch.ones(1, 2, 5, 5), {"stride": (0, 1)}),
        (torch.ones(1, 2, 5, 5), {"stride": (1.0, 1.0)}),
        (torch.ones(1, 2, 5, 5), {"stride": (1, 1, 1, 1)}),
        (torch.ones(1, 2, 5, 5), {"padding": (-1, 0)}),
        (torch.ones(1, 2, 5, 5), {"padding": (1, 1, 1)}),
        (torch.ones(1, 2, 5, 5), {"padding": "full"}),
        (torch.ones(1, 2, 5, 5), {"dilation": (0, 0)}),
        (torch.ones(1, 2, 5, 5), {"groups": 0}),
        (torch.ones(1, 2, 5, 5), {"bias": nn.Parameter(torch.ones(3))}),
        (torch.ones(1, 2, 5, 5), {"weight": nn.Parameter(torch.ones(2, 2, 3))}),
    ],
)
def test_invalid_input_raises_the_pytorch_error(layer_class, x, attributes):
    layer = layer_class(2, 2, 3)
    for name, value in attributes.items():
        setattr(layer, name, value)
    with pytest.raises((RuntimeError, TypeError, AssertionError)) as expected:
        layer(x)
    with pytest.raises(expected.type) as actual:
        accelerate(layer)(x)
    assert str(actual.value) == str(expected.value) and not torch.overrides.has_torch_function((layer.weight,))


@pytest.mark.parametrize("change", ["hook", "global hook", "forward", "class forward", "function", "stride", "padding"])
def test_a_change_after_repeated_calls_is_seen(change, monkeypatch, request):
    plain = nn.Conv2d(3, 4, 3, padding=1)
    accelerated, x = accelerate(copy.deepcopy(plain)), torch.randn(1, 3, 8, 8)
    with torch.no_grad():
        before = [accelerated(x) for _ in range(5)][-1]
        if change == "global hook":
            request.addfinalizer(nn.modules.module.register_module_forward_hook(lambda _, args, y: -y).remove)
        elif change == "class forward":
            monkeypatch.setattr(nn.Conv2d, "forward", lambda layer, x: -x)
        elif change == "function":
            monkeypatch.setattr(torch.nn.functional, "conv2d", lambda *args: -torch.conv2d(*args))
        for layer in (plain, accelerated):
            if change == "hook":
                layer.register_forward_pre_hook(lambda _, args: -args[0])
            elif change == "forward":
                layer.forward = torch.neg
            elif change == "stride":
                layer.stride = (2, 1)
            elif change == "padding":
                layer.padding_mode = "reflect"
        assert not torch.equal(accelerated(x), before)
        assert_same_tensors(accelerated(x), plain(x))
