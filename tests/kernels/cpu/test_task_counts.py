"""Single images give 64 threads enough tasks, and the partition for them changes no bit."""

from unittest import mock

import numpy as np
import pytest

import vicinal as vc
from tests.support.arrays import make_normal
from tests.support.replay import assert_same_bits, disable_prepared_calls
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.parallel.partition import MIN_TASK_NANOSECONDS

THREAD_COUNT = 64
LAYERS = {  # image size, filter shape, stride
    "stem": (224, (7, 7, 3, 64), 2),
    "pointwise": (56, (1, 1, 64, 256), 1),
    "pointwise on a small image": (7, (1, 1, 2048, 512), 1),
    "winograd": (56, (3, 3, 64, 64), 1),
    "winograd on a small image": (14, (3, 3, 256, 256), 1),
    "strided": (28, (3, 3, 256, 256), 2),
    "depthwise": (56, (3, 3, 1, 192), 1),
    "depthwise on a small image": (7, (7, 7, 1, 768), 1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_tasks_for_many_threads(name, restore_thread_count):
    size, filter_shape, stride = LAYERS[name]
    filter, options = make_normal(*filter_shape), {"strides": stride, "padding": "same"}
    x = make_normal(1, size, size, filter_shape[-1 if filter_shape[2] == 1 else 2])

    def compute_results(thread_count):
        vc.set_num_threads(thread_count)
        y = vc.conv2d(x, filter, **options)
        gradients = (
            vc.conv2d_backprop_input(y, filter, x.shape, **options),
            vc.conv2d_backprop_filter(x, y, filter_shape, **options),
        )
        return np.concatenate([array.ravel() for array in (y, *gradients)])

    expected = compute_results(1)
    with (
        disable_prepared_calls(),
        mock.patch.object(KernelLaunch, "__call__", autospec=True, side_effect=KernelLaunch.__call__) as spy,
    ):
        assert_same_bits(compute_results(THREAD_COUNT), expected)
    launches = [call.args[0] for call in spy.call_args_list]
    total_cost = sum(launch.cost for launch in launches)
    longest_task_cost = max(launch.cost / launch.task_count for launch in launches)
    assert longest_task_cost <= max(4 * MIN_TASK_NANOSECONDS, total_cost / 16)
