from dataclasses import dataclass, field

import numpy as np

import vicinal as vc


@dataclass
class Case:
    """`operator(**arrays, **options)` returns `results`; the cotangent `dy` of the first result gives `gradients`.

    `arrays` are converted to the framework's array type and `options` are not. A result of None is not checked.
    """

    id: str
    operator: str
    arrays: dict
    options: dict
    results: tuple
    dy: np.ndarray | None = None
    gradients: dict = field(default_factory=dict)
    tolerance: float = 2e-6  # relative to the largest finite magnitude
    is_traceable: bool = True


def make_integers(seed, *shape, dtype=np.float32):
    """Integers from -3 to 3, so that ties are frequent and sums are exact."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def check_case(case, driver):
    """Assert that the results, with and without differentiation, and the gradients match `case`."""

    def call_operator(arrays):
        results = getattr(vc, case.operator)(**arrays, **case.options)
        return results if isinstance(results, tuple) else (results,)

    def run_program(arrays):
        dy = arrays.pop("grad_output", None)
        actual_results = {f"result {index}": result for index, result in enumerate(call_operator(arrays))}
        if case.gradients:
            sources = [arrays[name] for name in case.gradients]
            y, gradients = driver.vjp(
                lambda *values: call_operator(arrays | dict(zip(case.gradients, values)))[0], sources, dy
            )
            actual_results |= {"differentiated result": y, **dict(zip(case.gradients, gradients))}
        return actual_results

    actual_results = driver.run(run_program, case.arrays | ({"grad_output": case.dy} if case.gradients else {}))
    expected_results = {f"result {index}": result for index, result in enumerate(case.results)}
    if case.gradients:
        expected_results |= {"differentiated result": actual_results["result 0"], **case.gradients}
    assert actual_results.keys() == expected_results.keys(), f"{case.id}: got {list(actual_results)}"
    for name, expected in expected_results.items():
        if expected is not None:
            _assert_matches(actual_results[name], expected, case.tolerance, f"{case.id}: {name}")


def _assert_matches(actual, expected, tolerance, label):
    is_narrowed = (actual.dtype, expected.dtype) == (np.int32, np.int64)  # an argmax, in JAX without 64-bit types
    assert actual.dtype == expected.dtype or is_narrowed, f"{label} has dtype {actual.dtype}, not {expected.dtype}"
    assert actual.shape == expected.shape, f"{label} has shape {actual.shape}, not {expected.shape}"
    if expected.dtype.kind == "f":
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=label)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=label)
