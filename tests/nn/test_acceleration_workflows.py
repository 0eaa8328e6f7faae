"""Accelerated models under autograd transforms, quantization, TorchScript, ONNX export and autocast."""

import contextlib
import io

import pytest
import torch
import torch.nn.functional as F
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.support.acceleration import assert_same_tensors, compute_gradients, make_input, make_model
from vicinal.nn import accelerate

# PyTorch deprecates several of the tools under test.
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("reset_compiler")]


class TaggedTensor(torch.Tensor):
    pass


class NegateConvolutions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return -func(*args) if func is F.conv2d else func(*args, **(kwargs or {}))


def call_in_context(make_context):
    def call_model(model, x):
        with make_context():
            return model(x)

    return call_model


def count_flops(model, x, counts_forward):
    counter = FlopCounterMode(display=False)
    with counter if counts_forward else contextlib.nullcontext():
        loss = model(x.requires_grad_()).sum()
    forward_flops = counter.get_total_flops()
    with counter:
        loss.backward()
    return forward_flops, counter.get_total_flops()


def compute_per_sample_gradients(model, x):
    call_for_per_sample_grads(model[:1])(x).sum().backward()
    return model[0].weight.grad_sample


def compute_second_derivatives(model, x):
    (gradient,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), model.parameters())


def compute_batched_gradients(model, x):
    y = model(x.requires_grad_())
    return torch.autograd.grad(y, [x, model[0].weight], torch.stack([y.detach(), -y.detach()]), is_grads_batched=True)


def compute_functional_gradients(model, x):
    def compute_loss(parameters, x):
        return torch.func.functional_call(model, parameters, x[None]).sin().sum()

    return torch.func.vmap(torch.func.grad(compute_loss), (None, 0))(dict(model.named_parameters()), x)


def quantize_eagerly(model, x, is_training):
    fuse = quantization.fuse_modules_qat if is_training else quantization.fuse_modules
    model = quantization.QuantWrapper(fuse(model.train(is_training), ["0", "1", "2"])).train(is_training)
    model.qconfig = quantization.default_qat_qconfig if is_training else quantization.default_qconfig
    model = (quantization.prepare_qat if is_training else quantization.prepare)(model)
    model(x)
    return torch.jit.script(quantization.convert(model.eval()))(x)


def quantize_with_fx(model, x, is_training):
    if is_training:
        model = quantize_fx.prepare_qat_fx(model.train(), quantization.get_default_qat_qconfig_mapping(), (x,))
    else:
        model = quantize_fx.prepare_fx(model, quantization.get_default_qconfig_mapping(), (x,))
    model(x)
    return quantize_fx.convert_fx(model.eval())(x)


def run_in_onnx_runtime(model, x, **options):
    onnxruntime = pytest.importorskip("onnxruntime")
    if options["dynamo"]:
        data = torch.onnx.export(model, (x,), verbose=False, **options).model_proto.SerializeToString()
    else:
        torch.onnx.export(model, (x,), file := io.BytesIO(), **options)
        data = file.getvalue()
    session = onnxruntime.InferenceSession(data)
    return torch.tensor(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


WORKFLOWS = {
    "inference mode": call_in_context(torch.inference_mode),
    "default device": call_in_context(lambda: torch.device("meta")),
    "function mode": call_in_context(NegateConvolutions),
    "subclass": lambda model, x: isinstance(model(x.as_subclass(TaggedTensor)), TaggedTensor),
    "meta": lambda model, x: model.to("meta")(x.to("meta")).shape,
    "complex": lambda model, x: model[0].to(torch.complex64)(x * 1j),
    "output_size": lambda model, x: model[3](input=model[0](x), output_size=[17, 16]),
    "checkpoint": lambda model, x: compute_gradients(model, x, lambda x: checkpoint(model, x, use_reentrant=False)),
    "zero gradient": lambda model, x: compute_gradients(model, x, lambda x: model(x).sgn()),
    "second derivatives": compute_second_derivatives,
    "is_grads_batched": compute_batched_gradients,
    "vectorize": lambda model, x: torch.autograd.functional.jacobian(model, x[:1, :, :2, :2], vectorize=True),
    "per-sample gradients": compute_per_sample_gradients,
    "vmap of grad": compute_functional_gradients,
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x,)),
    "functionalize": lambda model, x: torch.func.functionalize(model)(x),
    "flops": lambda model, x: count_flops(model, x, True),
    "backward flops": lambda model, x: count_flops(model, x, False),
    "exported flops": lambda model, x: count_flops(torch.export.export(model, (x,)).module(), x, True),
    "exported jvp": lambda model, x: torch.func.jvp(torch.export.export(model, (x,)).module(), (x,), (x,)),
    "fx": lambda model, x: torch.fx.symbolic_trace(model)(x),
    "trace": lambda model, x: torch.jit.freeze(torch.jit.trace(model, x))(x + 1),
    "script": lambda model, x: torch.jit.freeze(torch.jit.script(model))(x),
    "fuse_modules": lambda model, x: quantization.fuse_modules(model, ["0", "1", "2"])(x),
    "eager quantization": lambda model, x: quantize_eagerly(model, x, False),
    "eager QAT": lambda model, x: quantize_eagerly(model, x, True),
    "FX quantization": lambda model, x: quantize_with_fx(model, x, False),
    "FX QAT": lambda model, x: quantize_with_fx(model, x, True),
    "ONNX by TorchScript": lambda model, x: run_in_onnx_runtime(model, x, dynamo=False),
    "ONNX by export": lambda model, x: run_in_onnx_runtime(model, x, dynamo=True),
    "ONNX in inference mode": torch.inference_mode()(lambda model, x: run_in_onnx_runtime(model, x, dynamo=True)),
    "ONNX of a program": lambda model, x: run_in_onnx_runtime(torch.export.export(model, (x,)), x, dynamo=True),
}


@pytest.mark.parametrize("name", WORKFLOWS)
def test_accelerated_model_supports_pytorch_workflows(name):
    expected = WORKFLOWS[name](make_model(), make_input())
    assert_same_tensors(WORKFLOWS[name](accelerate(make_model()), make_input()), expected)


@pytest.mark.parametrize(
    "name",
    [
        *("inference mode", "default device", "subclass", "meta", "checkpoint", "zero gradient", "second derivatives"),
        *("is_grads_batched", "vmap of grad", "jvp", "backward flops", "fx", "trace", "script", "eager quantization"),
        *("FX quantization", "ONNX by TorchScript"),
    ],
)
def test_accelerated_pooling_supports_pytorch_workflows(name):
    def make_pooling_model():
        return make_model().extend([torch.nn.MaxPool2d(3, 2, 1), torch.nn.AvgPool2d(2)])

    expected = WORKFLOWS[name](make_pooling_model(), make_input())
    assert_same_tensors(WORKFLOWS[name](accelerate(make_pooling_model()), make_input()), expected)


@pytest.mark.parametrize("is_exported", [False, True])
def test_autocast_matches_pytorch(is_exported, kernel_calls):
    def compute_results(model):
        model = torch.export.export(model, (make_input(),)).module() if is_exported else model
        return compute_gradients(model, make_input(), torch.autocast("cpu")(model.forward))

    for actual, expected in zip(compute_results(accelerate(make_model())), compute_results(make_model()), strict=True):
        assert_same_tensors(actual / expected.abs().max(), expected / expected.abs().max(), 2e-2)  # bfloat16
    assert len(kernel_calls) == 6
