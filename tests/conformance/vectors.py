"""Results recorded from tfjs and TensorFlow, and tfjs-core's expected values. See ../data/vectors/README.md."""

import json
from pathlib import Path

import numpy as np

from tests.conformance.case import Case


def _decode_arrays(entries):
    return {name: np.array(entry["data"], np.float32).reshape(entry["shape"]) for name, entry in entries.items()}


def generate_cases():
    for path in sorted(Path(__file__).parent.parent.glob("data/vectors/*.jsonl")):
        for record in map(json.loads, path.read_text().splitlines()):
            arrays = _decode_arrays(record["inputs"])
            outputs = _decode_arrays(record["outputs"])
            options = record["attrs"]
            operator, dy = record["op"], arrays.pop("dy", None)
            if operator.endswith("_pool"):
                operator, options = operator + "2d", {"data_format": "channels_last"} | options
            gradients = {name: outputs["d" + name] for name in arrays if "d" + name in outputs}
            yield Case(record["id"], operator, arrays, options, (outputs.get("y"),), dy, gradients)


def generate_backprop_cases(case):
    """Cases for the public backprop functions that compute the input and filter gradients of `case`."""
    x, filter, dy = case.arrays["x"], case.arrays["filter"], case.dy
    calls = [(case.arrays | {"dy": dy}, {})] * 2
    if case.operator == "conv2d":
        calls = [
            ({"dy": dy, "filter": filter}, {"input_shape": x.shape}),
            ({"x": x, "dy": dy}, {"filter_shape": filter.shape}),
        ]
    for name, (arrays, shape), gradient in zip(("input", "filter"), calls, case.gradients.values()):
        yield Case(f"{case.id}-{name}", f"{case.operator}_backprop_{name}", arrays, case.options | shape, (gradient,))
