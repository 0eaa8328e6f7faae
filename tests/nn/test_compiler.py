"""`torch.compile(backend="vicinal")` in users' programs: training, and what freezing holds constant."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.acceleration import assert_same_tensors, compute_gradients, make_input, make_model
from tests.support.freezing import Function, check_frozen, freeze, get_step_names, randomize_model, record_programs
from tests.support.processes import start_python, wait_for_output
from vicinal.runtime.frozen import precompute_array

pytestmark = pytest.mark.usefixtures("reset_compiler")


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_it_trains_on_the_kernels(is_checkpointed, kernel_calls):
    def run_model(x, model):
        return checkpoint(model, x, use_reentrant=False) if is_checkpointed else model(x)

    def compute_seeded_gradients(model):
        torch.manual_seed(1)
        return compute_gradients(model, make_input())

    model = Function(run_model, nn.Sequential(make_model().train(not is_checkpointed), nn.Dropout()))
    eager_model, compiled = copy.deepcopy(model), torch.compile(model, backend="vicinal")
    for _ in range(2):
        assert_same_tensors(compute_seeded_gradients(compiled), compute_seeded_gradients(eager_model))
        for trained in (model, eager_model):
            next(trained.parameters()).data.mul_(2)  # no version counter shows this
    assert_same_tensors(model.state_dict(), eager_model.state_dict())
    assert set(kernel_calls) == {"conv", "conv_backprop_input", "conv_backprop_filter"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"options": {"frozen": True}}, r"options \['frozen'\]"),
        ({"options": {"freeze": "no"}}, "freeze='no'"),
        ({"mode": "max-autotune"}, "mode='max-autotune'"),
    ],
)
def test_an_invalid_option_is_named(options, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(make_model(), backend="vicinal", **options)(make_input())


def test_the_entry_point_needs_neither_an_import_nor_a_c_compiler():
    code = """
import torch
model, x = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 1), torch.nn.ReLU()), torch.randn(1, 3, 4, 4)
print(torch.allclose(torch.compile(model, backend="vicinal", options={"freeze": True})(x), model(x), atol=1e-5))
"""
    assert wait_for_output(start_python(code, PATH="", CXX="missing", CC="missing")) == "True"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_it_freezes_in_every_gradient_mode(mode):
    with mode(), record_programs() as programs:
        model = make_model()
        result = freeze(model)(make_input())
        assert_same_tensors(result, model(make_input()).detach())
    assert len(programs) == 1 and not result.requires_grad


def test_a_forward_method_without_gradients_is_frozen():
    with record_programs() as programs:
        freeze(Function(torch.no_grad()(lambda x, model: model(x)), make_model()))(make_input())
    assert len(programs) == 1 and torch.is_grad_enabled()


def test_an_input_gets_its_gradient():
    model = make_model()
    assert_same_tensors(compute_gradients(model, make_input(), freeze(model)), compute_gradients(model, make_input()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_parameter_as_the_input_is_not_frozen(mode):
    model, image = make_model(), nn.Parameter(make_input())
    frozen = freeze(model)
    with mode():
        for _ in range(3):
            image.data.mul_(2)
            assert_same_tensors(result := frozen(image), model(image))
            assert result.requires_grad == torch.is_grad_enabled()


def test_models_of_one_class_keep_their_own_weights():
    models, x = [randomize_model(make_model()) for _ in range(12)], make_input()
    for index, model in enumerate(models):
        model[0].weight.data.add_(index / 10)
    with record_programs() as programs:
        for model in models * 3:
            assert_same_tensors(freeze(model)(x), model(x).detach())
    assert len(programs) == len(models)


def test_new_weights_are_seen():
    model, x = make_model(), make_input()
    frozen = freeze(model)
    changes = (
        lambda: model.load_state_dict(randomize_model(make_model()).state_dict()),
        lambda: setattr(model[0], "weight", nn.Parameter(model[0].weight * 2)),
        lambda: model[1].running_mean.add_(1),
        model.train,
    )
    for change in changes:
        frozen(x), change()
        for _ in range(3):
            assert_same_tensors(frozen(x), model(x).detach())


def test_a_buffer_that_the_model_updates_is_not_frozen():
    class Accumulator(nn.Conv2d):
        def forward(self, x):
            return super().forward(x) + self.total.add_(1)

    model, x = Accumulator(3, 4, 1), make_input()
    model.register_buffer("total", torch.zeros(4, 1, 1))
    eager_model, frozen = copy.deepcopy(model), freeze(model)
    with torch.no_grad(), record_programs() as programs:
        for _ in range(4):
            assert_same_tensors(frozen(x), eager_model(x))
    assert len(programs) == 1 and model.total.max() == 4


def test_random_numbers_are_drawn_on_every_call():
    model = Function(lambda x, layer: layer(x) + torch.rand(8, 8), nn.Conv2d(3, 4, 1))
    results = []
    for call in (freeze(model), model):
        torch.manual_seed(1)
        results.append([call(make_input()).detach() for _ in range(3)])
    assert_same_tensors(*results)


def test_results_alias_as_in_eager_mode():
    def run_layer(x, layer):
        y = layer(x.mul_(2))
        return y, y[1], y.clone(), x[1], layer.weight[1:], layer.bias * 2

    model = Function(run_layer, nn.Conv2d(3, 4, 1))
    frozen = freeze(model)
    with torch.no_grad():
        for _ in range(3):
            outcomes = []
            for call in (frozen, model):
                results = call(x := make_input())
                for index in (0, 3, 5):
                    results[index].add_(1)
                outcomes.append((x, *results))
            assert_same_tensors(*outcomes)


def test_results_survive_later_and_concurrent_calls():
    model, inputs = make_model(), torch.randn(12, 2, 3, 64, 64).unbind()
    frozen = freeze(model)
    frozen(inputs[0])
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(frozen, inputs))
    assert_same_tensors(results, [model(x).detach() for x in inputs])


def test_a_repeated_size_is_frozen():
    layers = (
        nn.Conv2d(8, 32, 1),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(32, 32, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    model = nn.Sequential(*layers)
    frozen = freeze(model, dynamic=True)
    with torch.no_grad(), record_programs() as programs:
        for size in (4, 5, 6, 7, 5, 4, 5):
            x = torch.randn(size - 1, 8, size, 3 + size)
            assert_same_tensors(frozen(x), model(x))
    assert len(programs) == 2 and get_step_names(programs[1]).count("Convolution") == 2


def test_programs_share_equal_packed_filters():
    launch = lambda src, dst: np.copyto(dst.view(np.float32), src)  # noqa: E731
    first, equal, different = (precompute_array(launch, np.float32([0, last] * 100), 200) for last in (1, 1, 2))
    assert equal is first and different.tolist() == [0, 2] * 100


def test_sizes_that_depend_on_data_run_in_pytorch():
    model = Function(lambda x, a, b: b(a(x)[x.mean((1, 2, 3)) > -1]).relu(), nn.Conv2d(3, 4, 1), nn.Linear(8, 2))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert check_frozen(model, make_input(), fullgraph=True).count("Convolution") == 1


def test_graph_breaks_and_branches():
    def run_layers(x, a, b):
        y = a(x)
        y = y.relu() if y.sum() > 0 else -y
        return torch.cond(y.mean() > 0, b, lambda y: b(y) + 1, (y,))

    assert "Convolution" in check_frozen(Function(run_layers, nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)), make_input())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes_run_in_pytorch(dtype):
    assert "Convolution" not in check_frozen(make_model().to(dtype), make_input().to(dtype), tolerance=0)


def test_autocast_is_kept():
    with torch.autocast("cpu", torch.bfloat16):
        check_frozen(make_model(), make_input(), tolerance=0)


@pytest.mark.parametrize(
    "x",
    [
        torch.randn(3, 1, 8).expand(2, 3, 8, 8),
        torch.randn(2, 5, 16, 9)[:, 1:4, ::2, 1:],
        torch.randn(2, 3, 8, 8)._neg_view(),
        torch.randn(3, 8, 8),
    ],
    ids=["expanded", "sliced", "negated", "unbatched"],
)
def test_inputs_of_any_layout(x):
    assert "Convolution" in check_frozen(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()), x)


def test_a_meta_tensor_keeps_its_metadata():
    x, model = pytest.importorskip("monai.data").MetaTensor(make_input(), meta={"name": "scan"}), make_model()
    with torch.no_grad():
        result = freeze(model)(x)
        assert_same_tensors(result.as_tensor(), model(x).as_tensor())
    assert result.meta["name"] == "scan"


def test_deleting_a_model_releases_its_program():
    model = make_model()
    with record_programs() as programs:
        freeze(model)(make_input())
    programs.clear()
    reference = weakref.ref(model[0].weight.untyped_storage())
    del model
    gc.collect()
    assert reference() is None
