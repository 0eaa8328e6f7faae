"""The ways to run a model. Each peer gets the memory format and the options that make it fastest."""

import copy
import tempfile
from pathlib import Path

import onnxruntime
import torch

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def convert_to_channels_last(model, x):
    """A copy of the model, and the input. One-dimensional models have only one format."""
    memory_format = _CHANNELS_LAST.get(x.ndim, torch.contiguous_format)
    return copy.deepcopy(model).to(memory_format=memory_format), x.to(memory_format=memory_format)


def make_onnx_runtime_call(model, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the others
    with tempfile.TemporaryDirectory() as directory:
        torch.onnx.export(model, (x,), path := Path(directory) / "model.onnx", input_names=["x"], verbose=False)
        session = onnxruntime.InferenceSession(path, options)
    return lambda: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def make_compiled_call(model, x, **options):
    compiled = torch.compile(model, dynamic=False, **options)
    compiled(x)
    return lambda: compiled(x)


def make_inductor_call(model, x):
    with torch._inductor.config.patch(freezing=True):
        return make_compiled_call(*convert_to_channels_last(model, x))


def make_frozen_call(model, x):
    return make_compiled_call(model, x, backend="vicinal", options={"freeze": True})
