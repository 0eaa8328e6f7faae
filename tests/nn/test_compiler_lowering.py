"""What a frozen graph computes, and which steps it takes, against eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import vicinal as vc
import vicinal.nn
from tests.support.freezing import Function, check_frozen
from vicinal.nn.compiler import batching

pytestmark = pytest.mark.usefixtures("reset_compiler")

CONV, CALL, AFFINE, COPY = "Convolution", "Call", "Affine", "Copy"
ACTIVATIONS = [
    *(nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU(0.2), nn.PReLU(), nn.SiLU(True), nn.Sigmoid()),
    *(nn.GELU(), nn.GELU("tanh"), nn.Hardswish(), nn.Hardsigmoid()),
]


def make_images(*shape):
    """In the memory format of the kernels, so that no result needs a copy."""
    return torch.randn(shape or (2, 16, 9, 10)).movedim(1, -1).contiguous().movedim(-1, 1)


def make_conv(inputs=16, outputs=16, size=3, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_are_accurate_over_the_whole_range(activation):
    magnitudes = torch.cat([torch.linspace(0, 12, 5000), torch.logspace(-30, 37, 500)])
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([math.nan])])
    assert check_frozen(Function(lambda x, layer: layer(x.clone()), activation), x, tolerance=1.5e-6) == [AFFINE]


@pytest.mark.parametrize(
    "convolution",
    [
        make_conv(size=1),
        make_conv(bias=False),
        make_conv(stride=2),
        make_conv(groups=2),
        make_conv(groups=8),
        make_conv(groups=16),
        make_conv(size=4, groups=16),
        make_conv(dilation=2),
        nn.ConvTranspose2d(16, 16, 4, 2, 1, groups=2),
        nn.ConvTranspose2d(16, 16, 1, 2, output_padding=1),
        vicinal.nn.Conv2d(16, 16, 4, stride=2, padding="same"),
        vicinal.nn.ConvTranspose2d(16, 16, 3, stride=2, padding=((0, 1), (2, 0))),
        vicinal.nn.accelerate(make_conv()),
        nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), make_conv()),
        nn.utils.parametrizations.weight_norm(make_conv()),
    ],
    ids=lambda layer: " ".join(str(layer).split()),
)
def test_a_batch_norm_and_an_activation_join_the_convolution(convolution):
    model = nn.Sequential(convolution, nn.BatchNorm2d(16), nn.SiLU())
    assert check_frozen(model, make_images()) == [CONV]


@pytest.mark.parametrize("algorithm", ["direct", "winograd", "winograd_3d", "strided_phases", "dilated_lattices"])
def test_each_algorithm_adds_a_residual_before_the_activation(algorithm):
    stride, dilation = 1 + (algorithm == "strided_phases"), 1 + (algorithm == "dilated_lattices")
    layers = nn.Conv3d(16, 24, 3, stride, dilation, dilation), nn.Conv3d(16, 24, 1, stride), nn.BatchNorm3d(24)
    model = Function(lambda x, a, b, norm: (norm(a(x)) + b(x)).relu(), *layers)
    with vc.use_algorithm("convolution", algorithm), vc.report_algorithms() as report:
        assert check_frozen(model, make_images(2, 16, 5, 9, 10)) == [CONV, CONV]
    assert algorithm in report["convolution"]


GRAPHS = {
    "residual of the input": (lambda x, a, b: a(x) + x, [COPY, CONV]),
    "residual that is read later": (
        lambda x, a, b: (b(x.relu()) + (y := a(x))) * y,
        [AFFINE, CONV, COPY, CONV, AFFINE],
    ),
    "residual that the convolution reads": (lambda x, a, b: b(y := a(x)) + y, [CONV, COPY, CONV]),
    "residual that is a result": (lambda x, a, b: ((y := a(x).relu()), b(x) + y), [CONV, COPY, CONV]),
    "result before its activation": (lambda x, a, b: ((y := a(x)), y.relu()), [CONV, AFFINE]),
    "concatenation": (lambda x, a, b: torch.cat([(y := a(x)), b(y).relu()], 1), [CONV, CONV]),
    "repeated part": (lambda x, a, b: torch.cat([(y := a(x)), y, x], 1), [CONV, COPY, COPY]),
    "concatenated samples": (lambda x, a, b: b(torch.cat([a(x), x])), [CONV, COPY, CONV]),
    "split": (lambda x, a, b: torch.mul(*a(x).chunk(2, 1)), [CONV, AFFINE]),
    "squeeze and excitation": (lambda x, a, b: x * a(x.mean((2, 3), True)).sigmoid(), [CALL, CONV, AFFINE]),
    "spatial gate": (lambda x, a, b: a(x) * x[:, :1], [CONV, AFFINE]),
    "scalars": (lambda x, a, b: 1 - a((x - 0.5) / 4) * 2, [AFFINE, AFFINE, CONV]),
    "constant per row": (lambda x, a, b: a(x) * torch.arange(9.0)[:, None], [CONV, AFFINE]),
    "unknown operator": (lambda x, a, b: b(a(x).sin()), [CONV, "sin", CONV]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graphs_match_eager_mode_in_few_steps(name):
    function, expected = GRAPHS[name]
    names = check_frozen(Function(function, make_conv(), make_conv(size=1)), make_images())
    assert sorted(names) == sorted(expected)


@pytest.mark.parametrize(
    "layer",
    [
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(2, ceil_mode=True, divisor_override=3),
        nn.AdaptiveAvgPool2d((3, 5)),
        nn.Upsample(scale_factor=2),
        nn.Upsample((13, 7), mode="nearest-exact"),
        nn.Upsample(scale_factor=1.7, mode="bilinear"),
        nn.Upsample((20, 4), mode="bilinear", align_corners=True),
        # PyTorch 2.10 traces these two with other strides than eager mode gives.
        nn.Sequential(nn.ReflectionPad2d((1, 2, 3, 0)), Function(lambda x: x.contiguous())),
        nn.Sequential(nn.ReplicationPad2d(2), Function(lambda x: x.contiguous())),
        nn.ConstantPad2d((1, 0, 2, 3), 1.5),
        nn.GroupNorm(4, 20),
        nn.InstanceNorm2d(20, affine=True),
        nn.BatchNorm2d(20, affine=False),
        nn.LayerNorm([9, 10]),
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(20, 7)),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(20, 8, 5, 2), nn.MaxPool1d(2), nn.Upsample(30, mode="linear")),
        nn.Sequential(nn.Unflatten(1, (4, 5)), nn.MaxPool3d(2), nn.Upsample(scale_factor=2, mode="trilinear")),
    ],
    ids=lambda layer: " ".join(str(layer).split())[:80],
)
@pytest.mark.parametrize("is_contiguous", [True, False])
def test_layers_between_convolutions_run_natively(layer, is_contiguous):
    x = make_images(2, 16, 9, 10)
    names = check_frozen(nn.Sequential(make_conv(16, 20, 1), layer), x.contiguous() if is_contiguous else x)
    assert set(names) - {"view", "squeeze.dim", "as_strided"} <= {CONV, CALL, AFFINE, COPY}


def test_normalizations_keep_their_accuracy_far_from_zero():
    x = make_images(1, 8, 150, 151) + 100
    for model in (nn.GroupNorm(2, 8), Function(lambda x, norm: norm(x.movedim(1, -1)), nn.LayerNorm(8))):
        with torch.no_grad():
            frozen = torch.compile(model, backend="vicinal", options={"freeze": True})
            torch.testing.assert_close(frozen(x).double(), model.double()(x.double()), atol=1e-4, rtol=1e-4)


def test_a_convnext_block_is_four_steps():
    def run_block(x, depthwise, norm, expand, project):
        y = project(F.gelu(expand(norm(depthwise(x).permute(0, 2, 3, 1))))).permute(0, 3, 1, 2)
        return x + y * torch.linspace(-1, 1, 16).view(1, -1, 1, 1)

    block = Function(run_block, make_conv(size=7, groups=16), nn.LayerNorm(16), nn.Linear(16, 40), nn.Linear(40, 16))
    assert check_frozen(nn.Sequential(make_conv(size=1), block), make_images()) == [CONV, CONV, CALL, CONV, CONV]


@pytest.mark.parametrize(
    "layer",
    [
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.MaxPool2d(2, dilation=2),
        nn.MaxPool2d(2, return_indices=True),
        nn.AdaptiveAvgPool2d(4),
        nn.Upsample(scale_factor=2, mode="bicubic"),
        nn.PReLU(16),
        nn.Hardtanh(),
        vicinal.nn.Opening2d(16, 3),
        Function(lambda x: x.double().exp().float()),
        Function(lambda x: x.as_strided((4, 4), (1, 17))),
        Function(lambda x: x[:0].relu()),
        Function(lambda x: x.view(torch.int32).view(torch.float32) / x),
    ],
    ids=lambda layer: str(layer).split("(")[0],
)
def test_other_layers_run_in_pytorch(layer):
    names = check_frozen(nn.Sequential(make_conv(), layer), torch.randn(2, 16, 9, 10), tolerance=1e-3)
    assert CONV in names and set(names) - {CONV, CALL, AFFINE, COPY}


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e20])
def test_a_special_value_stays_in_its_windows(value):
    x = make_images(1, 16, 20, 21)
    x[0, 3, 9, 0] = value
    model = nn.Sequential(make_conv(groups=16), make_conv(), nn.ReLU(), nn.MaxPool2d(2))
    assert check_frozen(model, x) == [CONV, CONV, CALL]


def test_a_large_batch_runs_in_parts(monkeypatch):
    monkeypatch.setattr(batching, "_CACHED_ELEMENTS_PER_THREAD", 1)
    monkeypatch.setattr(batching, "_WEIGHT_COST", 0)

    def run_network(x, a, b, norm):
        y = a(x).relu()
        z = torch.cat([y, b(y * y.mean((2, 3), True))], 1)
        return norm(z.permute(0, 2, 3, 1)), y * torch.arange(len(x))[:, None, None, None].float() + y[:1]

    batch_size = 2 * torch.get_num_threads() + 1
    model = Function(run_network, make_conv(), make_conv(size=1), nn.LayerNorm(32))
    assert check_frozen(model, make_images(batch_size, 16, 9, 10)).count(CONV) == 6


UNARY = [
    *(F.relu, torch.relu_, torch.clone, torch.sin, lambda x: x * 2 + 1, lambda x: x.transpose(2, 3)),
    *(lambda x: x.contiguous(), lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), lambda x: x.flip(0)),
    lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
    lambda x: F.pad(x, (1, 0, 0, 1))[..., 1:, :-1],
]
BINARY = [
    *(
        torch.add,
        torch.add,
        torch.sub,
        torch.mul,
        lambda a, b: a.add_(b.clone()),
        lambda a, b: a * b.mean((2, 3), True),
    ),
    *(lambda a, b: torch.cat([a, b], 1)[:, 8:24], lambda a, b: torch.add(*torch.cat([a, b], 1).chunk(2, 1))),
]


@settings(max_examples=settings.default.max_examples * 2 // 3)
@given(st.data())
def test_random_graphs_match_eager_mode(data):
    torch.manual_seed(0)
    layers = make_conv(size=1), make_conv(), make_conv(groups=16), nn.BatchNorm2d(16), make_conv(32, 16, 1)
    operators = [(1, layer) for layer in layers[:4]] * 3 + [(1, f) for f in UNARY] + [(2, f) for f in BINARY] * 2
    operators += [(2, lambda a, b: layers[4](torch.cat([a, b], 1)))] * 3
    nodes, node_count = [], data.draw(st.integers(3, 12))
    for index in range(node_count):
        arity, function = data.draw(st.sampled_from(operators))
        nodes.append((function, [index - data.draw(st.integers(0, min(index, 3))) for _ in range(arity)]))
    extra_result = data.draw(st.integers(0, node_count))

    def run_graph(x, *layers):
        values = [layers[0](x)]
        for function, indices in nodes:
            values.append(function(*(values[index] for index in indices)))
        return values[-1].contiguous(), values[extra_result].contiguous()

    x = make_images(data.draw(st.sampled_from([1, 3])), 16, 8, 8)
    assert CONV in check_frozen(Function(run_graph, *layers), x if data.draw(st.booleans()) else x.contiguous())
