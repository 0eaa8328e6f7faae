import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vicinal as vc
import vicinal.nn
from vicinal.nn import Conv2d, ConvTranspose2d, accelerate

LAYERS = [
    ("Conv2d", {"kernel_size": 3}),
    ("Conv2d", {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "bias": False}),
    ("Conv2d", {"kernel_size": 4, "padding": "same", "groups": 2}),
    ("Conv2d", {"kernel_size": 3, "padding": "valid", "groups": 4}),
    ("Conv2d", {"kernel_size": 3, "padding": (2, 1), "padding_mode": "reflect"}),
    ("Conv2d", {"kernel_size": (2, 4), "padding": "same", "padding_mode": "circular"}),
    ("Conv2d", {"kernel_size": 1, "stride": 2, "padding": 1, "padding_mode": "replicate"}),
    ("ConvTranspose2d", {"kernel_size": 4, "stride": 2, "padding": 1}),
    ("ConvTranspose2d", {"kernel_size": 1, "stride": 3}),
    ("ConvTranspose2d", {"kernel_size": 3, "stride": (2, 3), "padding": (1, 3), "output_padding": (1, 2), "groups": 2}),
    ("ConvTranspose2d", {"kernel_size": 3, "dilation": 3, "padding": 1, "output_padding": 2, "groups": 4}),
]
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def compute_value_and_gradients(layer, x, *arguments):
    y = layer(x, *arguments)
    return y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])


@pytest.mark.parametrize("shape", [(2, 4, 9, 10), (4, 9, 10)])
@pytest.mark.parametrize(("name", "options"), LAYERS)
def test_layers_match_pytorch(name, options, shape):
    torch_layer, vicinal_layer = (
        getattr(module, name)(4, 8, dtype=torch.float64, **options) for module in (nn, vicinal.nn)
    )
    vicinal_layer.load_state_dict(torch_layer.state_dict())
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    for layer in (vicinal_layer, accelerate(copy.deepcopy(torch_layer))):
        torch.testing.assert_close(compute_value_and_gradients(layer, x), compute_value_and_gradients(torch_layer, x))
        assert repr(layer) == repr(torch_layer)


def test_strided_same_and_uneven_padding():
    x = torch.randn(1, 2, 8, 9)
    for padding, edges in (("same", (1, 1, 0, 1)), (((0, 2), (3, 1)), (3, 1, 0, 2))):
        layer = Conv2d(2, 3, 3, 2, padding)
        expected = F.conv2d(F.pad(x, edges), layer.weight, layer.bias, 2)
        torch.testing.assert_close(layer(x), expected)
        torch.testing.assert_close(torch.func.vmap(layer)(x), expected)


def test_transposed_same_uneven_padding_and_output_size():
    x = torch.randn(1, 2, 4, 5)
    for padding, crop in (("same", (0, -1, 0, -1)), (((0, 2), (3, 1)), (-3, -1, 0, -2))):
        layer = ConvTranspose2d(2, 3, 3, 2, padding)
        expected = F.pad(F.conv_transpose2d(x, layer.weight, layer.bias, 2), crop)
        torch.testing.assert_close(layer(x), expected)
        torch.testing.assert_close(torch.func.vmap(layer)(x), expected)
    torch_layer = nn.ConvTranspose2d(2, 3, 3, 2, 1)
    vicinal_layer = accelerate(copy.deepcopy(torch_layer))
    torch.testing.assert_close(vicinal_layer(x, output_size=[8, 9]), torch_layer(x, output_size=[8, 9]))
    with pytest.raises(ValueError, match=r"from \[7, 9\] to \[8, 10\]"):
        vicinal_layer(x, output_size=[9, 9])


def test_invalid_layers_and_inputs():
    with pytest.raises(ValueError, match="padding is 'full'"):
        Conv2d(2, 2, 3, padding="full")
    for padding in (0, ((0, 1), (0, 1))):
        with pytest.raises(RuntimeError, match="to have 2 channels, but got 4"):
            Conv2d(2, 4, 3, padding=padding)(torch.ones(1, 4, 5, 5))
    with pytest.raises(ValueError, match=r"output_size is \[9, 9\]; it must be from \[7, 9\] to \[8, 10\]"):
        ConvTranspose2d(2, 3, 3, 2, "same")(torch.ones(2, 4, 5), output_size=[9, 9])
    with pytest.raises(ValueError, match=r"output_padding is \(2, 2\)"):
        ConvTranspose2d(2, 3, 3, 2, "same", 2)(torch.ones(2, 4, 5))


def make_padded_model():
    return nn.Sequential(
        Conv2d(3, 4, 3, 2, "same"),
        Conv2d(4, 4, 3, padding=((0, 2), 1), groups=2),
        Conv2d(4, 4, 2, 2, "SAME", padding_mode="replicate"),
        Conv2d(4, 4, 3, padding=1),
        ConvTranspose2d(4, 4, 3, 2, "same"),
        ConvTranspose2d(4, 4, 1, 2, "same"),
        ConvTranspose2d(4, 4, 3, 2, ((0, 2), (3, 1)), 1),
        ConvTranspose2d(4, 2, 2, 1, "valid"),
        ConvTranspose2d(2, 2, 2, 2),
    ).double()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
        lambda model, x: torch.func.functionalize(model),
    ],
    ids=["script", "trace", "fx", "compile", "functionalize"],
)
def test_extra_paddings_are_preserved_by_conversion(convert):
    model, x = make_padded_model(), torch.randn(2, 3, 9, 12, dtype=torch.float64, requires_grad=True)
    layers, converted = list(model), convert(model, torch.randn(1, 3, 8, 7, dtype=torch.float64))
    actual, expected = converted(x), model(x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (actual, expected)))
    assert list(model) == layers


def test_extra_paddings_have_second_and_batched_derivatives():
    x = torch.randn(1, 2, 4, 3, dtype=torch.float64, requires_grad=True)
    for layer in (Conv2d(2, 2, 3, 2, "same"), ConvTranspose2d(2, 1, (1, 3), 2, "same")):

        def call_layer(x, weight, layer=layer):
            return torch.func.functional_call(layer.double(), {"weight": weight}, x)

        inputs = x, layer.weight.detach().double().requires_grad_()
        assert torch.autograd.gradcheck(call_layer, inputs, check_batched_grad=True, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(call_layer, inputs, fast_mode=True)


def test_layers_follow_the_chosen_backend():
    layer, x = Conv2d(32, 32, 3), torch.randn(1, 32, 20, 20)
    with vc.use_backend("reference"):
        reference_result = layer(x)
    torch.testing.assert_close(layer(x), reference_result)
    assert not torch.equal(layer(x), reference_result)
