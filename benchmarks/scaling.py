"""How time and memory scale when a typical input becomes ten times larger."""

import tracemalloc

import vicinal as vc
from benchmarks.harness import RNG, make_random_array, measure_median_times
from vicinal.runtime import allocator


def _make_gradient_call(function, *arrays):
    dy = function(*arrays)
    return lambda: vc.grads(function)(arrays, dy)


def _generate_calls(scale):
    """Create the calls lazily, so that their inputs are not all in memory at once."""
    yield (
        "conv2d with gradients",
        _make_gradient_call(vc.conv2d, make_random_array(8 * scale, 56, 56, 64), make_random_array(3, 3, 64, 64)),
    )
    yield (
        "depthwise with gradients",
        _make_gradient_call(
            vc.depthwise_conv2d, make_random_array(8 * scale, 56, 56, 96), make_random_array(7, 7, 96, 1)
        ),
    )
    yield (
        "dilation with gradients",
        _make_gradient_call(vc.dilation2d, make_random_array(1024 * scale, 1024, 3), make_random_array(5, 5, 3)),
    )
    image = make_random_array(1024 * scale, 2048)
    yield "99x99 box with gradient", _make_gradient_call(lambda x: vc.dilation2d(x, vc.box(99, 99)), image)
    yield "disk of radius 15", lambda: vc.dilation2d(image, vc.disk(15))
    mask = make_random_array(512 * scale, 1024)
    marker = mask - 1
    yield "reconstruction", lambda: vc.reconstruction(marker, mask, vc.box(3, 3))
    positions = RNG.random((100_000 * scale, 3), "float32")
    neighbors, features = vc.knn(positions, 16)[0], make_random_array(len(positions), 64)
    yield "knn", lambda: vc.knn(positions, 16)
    yield "farthest points", lambda: vc.farthest_point_sample(positions, ratio=0.25)
    yield "flex_pool with gradient", _make_gradient_call(lambda x: vc.flex_pool(x, neighbors), features)
    weights = make_random_array(3, 64, 64), make_random_array(64, 64)
    yield (
        "flex_conv with gradients",
        _make_gradient_call(lambda x, *w: vc.flex_conv(x, positions, neighbors, *w), features, *weights),
    )


def _measure_time_and_memory(call):
    call()
    seconds = measure_median_times({"call": call}, round_count=3)["call"]
    allocator._free_blocks.clear()  # tracemalloc does not count reused blocks
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def main():
    baseline = {name: _measure_time_and_memory(call) for name, call in _generate_calls(1)}
    for name, call in _generate_calls(10):
        (seconds, peak), (scaled_seconds, scaled_peak) = baseline[name], _measure_time_and_memory(call)
        print(
            f"{name:26} {seconds * 1e3:7.1f} ms, {peak / 1e6:6.1f} MB; at ten times the size, "
            f"{scaled_seconds / seconds:4.1f}x the time and {scaled_peak / peak:4.1f}x the memory"
        )
