"""The Triton flex convolution against the cpu back end, and its use of tensor cores."""

import json
import math
import textwrap

import pytest
import torch

import vicinal as vc
from tests.support.arrays import make_normal
from tests.support.assertions import assert_close
from tests.support.processes import start_python, wait_for_output
from tests.support.triton_kernels import DEVICE, FIRST, LAST, assert_matches_cpu, make_neighbors
from vicinal.kernels.triton.points.flex_conv import plan_gemm


@pytest.mark.parametrize(
    ("operator", "dims", "input_channels", "output_channels", "dtype", "layout"),
    [
        (vc.flex_conv, 3, 35, 5, torch.float32, LAST),
        (vc.flex_conv, 1, 2, 130, torch.bfloat16, FIRST),
        (vc.flex_conv_transpose, 5, 3, 4, torch.float64, FIRST),
    ],
)
def test_flex_conv_far_from_the_origin(
    operator, dims, input_channels, output_channels, dtype, layout, determinism_mode
):
    clouds, points, rows = (1 if dims == 3 else 2), 9, (34 if dims == 3 else 7)
    features = torch.tensor(make_normal(clouds, points if operator is vc.flex_conv else rows, input_channels)).to(dtype)
    positions, centers = (make_normal(clouds, count, dims, dtype=float) + 1e7 for count in (points, rows))
    cloud = [
        torch.as_tensor(array) for array in (features, positions, centers, make_neighbors(points, clouds, rows, 3))
    ]
    weights = [torch.tensor(make_normal(*shape, input_channels, output_channels)).to(dtype) for shape in ((dims,), ())]

    def f(features, positions, centers, neighbors, theta, beta):
        return operator(features, positions, neighbors, theta, beta, centers=centers, **layout)

    cloud = [array.mT.contiguous() if layout is FIRST else array for array in cloud]
    assert_matches_cpu(f, *cloud, *weights, tolerance=20 * torch.finfo(dtype).eps if dtype.itemsize > 2 else 2**-7)


def make_inputs(operator, dtype, dims=3, channels=(5, 4), row_count=7, slot_count=3):
    """Random arguments of `operator`, and the gradient of its output."""
    point_count = 9
    input_rows, output_rows = (point_count, row_count) if operator is vc.flex_conv else (row_count, point_count)
    shapes = {
        "features": (input_rows, channels[0]),
        "theta": (dims, *channels),
        "beta": channels,
        "grad_output": (output_rows, channels[1]),
    }
    return {name: torch.tensor(make_normal(*shape)).to(dtype) for name, shape in shapes.items()} | {
        "positions": torch.tensor(make_normal(point_count, dims)),
        "centers": torch.tensor(make_normal(row_count, dims)),
        "neighbors": torch.tensor(make_neighbors(point_count, row_count, slot_count)),
    }


def compute_output_and_gradients(operator, inputs, device):
    arguments = {name: tensor.to(device, copy=True) for name, tensor in inputs.items()}
    grad_output = arguments.pop("grad_output")
    leaves = {name: tensor.requires_grad_() for name, tensor in arguments.items() if name != "neighbors"}
    output = operator(**arguments)
    output.backward(grad_output)
    return {"output": output.detach().cpu()} | {name: leaf.grad.cpu() for name, leaf in leaves.items()}


def compute_actual_and_expected(operator, inputs):
    """The results of the Triton kernels, and those of the cpu back end in float64."""
    with vc.use_backend("triton"):
        actual = compute_output_and_gradients(operator, inputs, DEVICE)
    doubles = {name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in inputs.items()}
    return actual, compute_output_and_gradients(operator, doubles, "cpu")


def assert_matches_float64(operator, inputs):
    """To the machine epsilon of each result's dtype: one rounding of the moments, and one of the result."""
    actual, expected = compute_actual_and_expected(operator, inputs)
    for name, result in actual.items():
        assert_close(result.double(), expected[name], max(torch.finfo(result.dtype).eps, 2e-6))


@pytest.mark.parametrize(
    ("operator", "dtype", "dims", "channels", "row_count"),
    [
        (vc.flex_conv, torch.float16, 3, (48, 5), 34),
        (vc.flex_conv, torch.float16, 4, (3, 130), 7),
        (vc.flex_conv, torch.bfloat16, 3, (20, 18), 34),
        (vc.flex_conv_transpose, torch.float16, 2, (18, 20), 7),
        (vc.flex_conv_transpose, torch.bfloat16, 5, (3, 4), 7),
    ],
)
def test_half_precision_matches_float64(operator, dtype, dims, channels, row_count, determinism_mode):
    assert_matches_float64(operator, make_inputs(operator, dtype, dims, channels, row_count))


# The exponents of two that scale the inputs, so that the moments leave float16's range and the results do not.
RANGE_CASES = {
    "large offsets": {"positions": 20, "centers": 20, "theta": -14, "grad_output": -14, "beta": 4},
    "small offsets": {"positions": -24, "centers": -24, "theta": 13, "grad_output": 10, "beta": -12},
    "large features": {"features": 14, "theta": -8, "grad_output": -8, "beta": -8},
    "small features": {"features": -12, "positions": -10, "centers": -10, "theta": 12, "grad_output": 8},
}


@pytest.mark.parametrize("operator", [vc.flex_conv, vc.flex_conv_transpose])
@pytest.mark.parametrize("case", RANGE_CASES)
def test_moments_outside_the_range_of_float16(operator, case, determinism_mode):
    inputs = make_inputs(operator, torch.float16)
    for name, exponent in RANGE_CASES[case].items():
        inputs[name] *= 2.0**exponent
    assert_matches_float64(operator, inputs)


def test_the_sum_of_many_neighbors_exceeds_float16():
    inputs = make_inputs(vc.flex_conv, torch.float16, slot_count=40)
    inputs["features"] = 4000 + 100 * inputs["features"]
    for name in ("theta", "beta", "grad_output"):
        inputs[name] /= 256
    assert_matches_float64(vc.flex_conv, inputs)


def test_each_row_and_term_has_its_own_scale():
    """The moments of the rows, and those of the first row's two terms, differ by a factor of up to 2**36."""
    offsets = 2.0 ** torch.tensor([[-36], [-24], [-2], [0]])
    features, theta = torch.tensor([[1.5]]).half(), torch.tensor([[[2.0**15]]]).half()
    arguments = features, torch.zeros(1, 1), torch.zeros(4, 1, dtype=torch.int32), theta, 0 * theta[0]
    with vc.use_backend("triton"):
        output = vc.flex_conv(*(tensor.to(DEVICE) for tensor in arguments), centers=-offsets.to(DEVICE))
    assert torch.equal(output.cpu().float(), 1.5 * 2**15 * offsets)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_moments_round_to_nearest_even(dtype):
    eps = torch.finfo(dtype).eps
    offsets = 1 + eps * torch.tensor([[0.25], [0.5], [0.75], [1.5]])
    one = torch.ones(1, 1, dtype=dtype)
    arguments = one, torch.zeros(1, 1), torch.zeros(4, 1, dtype=torch.int32), one[None], -one
    with vc.use_backend("triton"):
        output = vc.flex_conv(*(tensor.to(DEVICE) for tensor in arguments), centers=-offsets.to(DEVICE))
    assert output.flatten().tolist() == [0, 0, eps, 2 * eps]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_non_finite_feature_affects_only_its_rows_and_channel(dtype, value):
    inputs = make_inputs(vc.flex_conv, dtype)
    inputs["features"][inputs["neighbors"].max(), 1] = value
    actual, expected = compute_actual_and_expected(vc.flex_conv, inputs)
    for name in ("output", "theta", "beta"):
        is_finite = expected[name].isfinite()
        assert is_finite.any() and not is_finite.all()
        assert torch.equal(actual[name].isfinite(), is_finite)  # NaN or infinity, by the order of summation
        assert_close(actual[name][is_finite].double(), expected[name][is_finite], torch.finfo(dtype).eps)


def run_with_compiler(code):
    """The JSON that `code` prints, in a process that does not interpret the kernels."""
    imports = (
        "import json, re, torch\n"
        "from tests.support.triton_cases.flex_conv import run_each_variant, run_flex_conv\n"
        "from tests.support.triton_compilation import compile_kernels, get_resource_usage, list_specializations\n"
    )
    return json.loads(wait_for_output(start_python(imports + textwrap.dedent(code), TRITON_INTERPRET="0")))


@pytest.mark.parametrize("capability", [80, 90])
def test_half_precision_uses_tensor_cores_without_spilling(capability):
    kernels = run_with_compiler(rf"""
        kernels = []
        for dtype, channels, is_deterministic in [
            ("float16", (3, 16), False),
            ("float16", (64, 64), False),
            ("float16", (128, 256), True),
            ("bfloat16", (64, 64), False),
        ]:
            torch.use_deterministic_algorithms(is_deterministic)
            for kernel in compile_kernels(lambda: run_flex_conv(getattr(torch, dtype), *channels), {capability}):
                types = re.findall(r"\b(?:mma|wgmma\.mma_async)\.sync\S*?\.(f32\.\w+\.\w+)", kernel.asm["ptx"])
                _, stack_bytes = get_resource_usage(kernel)
                kernels.append([kernel.name, dtype, sorted(set(types)), stack_bytes])
        print(json.dumps(kernels))
    """)
    names = {"_convolve_tile", "_sum_weight_gradient", "_scatter_edge_gradients"}
    for dtype, mma_type in {"float16": "f32.f16.f16", "bfloat16": "f32.bf16.bf16"}.items():
        for name in names:
            variants = [kernel[2:] for kernel in kernels if kernel[:2] == [name, dtype]]
            assert variants and all(variant == [[mma_type], 0] for variant in variants), (name, variants)


def test_a_new_point_count_compiles_nothing():
    first_keys, *other_keys = run_with_compiler("""
        counts = 20_000, 19_997, 17
        print(json.dumps([sorted(map(str, list_specializations(lambda: run_each_variant(n)))) for n in counts]))
    """)
    assert first_keys and all(keys == first_keys for keys in other_keys)


def test_tf32_follows_the_matmul_precision():
    weights = torch.empty(4, 8, 8)
    assert plan_gemm(weights).precision.value == "ieee"
    torch.set_float32_matmul_precision("high")
    try:
        assert [plan_gemm(tensor).precision.value for tensor in (weights, weights.double())] == ["tf32", "ieee"]
    finally:
        torch.set_float32_matmul_precision("highest")
