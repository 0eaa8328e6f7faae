"""`jax.export` with symbolic sizes, against NumPy calls."""

import jax
import numpy as np
import pytest

import vicinal as vc
from tests.support.arrays import make_normal
from tests.support.jax_cases import CASES, add_gradients, assert_matches_numpy, make_arguments


def export_function(function, *shapes, constraints=(), **options):
    scope = jax.export.SymbolicScope(constraints)
    specs = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), np.float32) for shape in shapes]
    return jax.export.export(jax.jit(function), **options)(*specs)


@pytest.mark.parametrize("name", CASES)
def test_symbolic_batch_and_symbolic_spatial_sizes(name):
    function, x_shape, weights_shape = CASES[name]
    template = "b, 2, n" if "channels first" in name else "b, h, w, 2" if len(x_shape) == 4 else "b, n, 3"
    shapes = template, str(weights_shape)
    constraints = ["n >= 10"] if "n, 3" in template else []
    exported = export_function(add_gradients(function), *shapes, constraints=constraints, platforms=["cpu", "cuda"])
    sizes = {"b": 3, "h": 7, "w": 6, "n": 131}
    arrays = make_arguments(name, [int(sizes.get(size, size)) for size in template.split(", ")])
    assert_matches_numpy(exported.call(*arrays), function, arrays)


@pytest.mark.parametrize("constraints", [[], ["h >= 12", "w >= 12"]])
def test_sequence_of_layers_that_shrink_symbolic_axes(constraints):
    def run_layers(x, w):
        return vc.max_pool2d(vc.erosion2d(vc.conv2d(x, w), w[0], 2, "valid"), 2)

    exported = export_function(add_gradients(run_layers), "b, h, w, 2", "3, 2, 2, 2", constraints=constraints)
    arrays = make_normal(2, 13, 12, 2), make_normal(3, 2, 2, 2)
    assert_matches_numpy(exported.call(*arrays), run_layers, arrays)
    with pytest.raises(ValueError):
        exported.call(make_normal(2, 3, 3, 2), arrays[1])


def test_symbolic_channels_and_vmap():
    function = jax.vmap(add_gradients(vc.conv2d), (0, None))
    x, w = make_normal(2, 5, 5, 3), make_normal(2, 2, 3, 4)
    results = export_function(function, "b, 5, 5, c", "2, 2, c, d").call(x, w)
    assert_matches_numpy([result[1] for result in results], vc.conv2d, (x[1], w))


def test_seeded_sample_of_a_symbolic_batch():
    exported = export_function(lambda x: vc.idiss_sample(x, vc.knn(x, 3)[0], 9, seed=1), "b, 9, 3")
    np.testing.assert_array_equal(np.sort(exported.call(make_normal(2, 9, 3))), [range(9)] * 2)


def test_undecidable_sizes_are_errors():
    with pytest.raises(Exception, match="'n' < '4' is inconclusive"):  # JAX 0.10.0 has no jax.errors class for it
        export_function(lambda x: vc.knn(x, 4), "n, 3")
    with pytest.raises(ValueError, match="farthest_point_sample: ratio needs a constant number of points"):
        export_function(lambda x: vc.farthest_point_sample(x, ratio=0.5), "n, 3")


@pytest.mark.parametrize("value", [2, np.nan])
def test_invalid_reconstruction_gives_nan(value):
    marker, mask = np.float32([[0, value], [0, 0]]), np.ones((2, 2), np.float32)
    exported = export_function(lambda marker, mask: vc.reconstruction(marker, mask, vc.box(3, 3)), "h, w", "h, w")
    assert np.isnan(exported.call(marker, mask)).all()


def test_host_backend_cannot_be_exported():
    with vc.use_backend("cpu"), pytest.raises(NotImplementedError, match="cannot be exported"):
        export_function(lambda x: vc.avg_pool2d(x, 2), "4, 4")
