"""Every framework and back end against the cases in conformance/. "triton" runs them in tests/kernels/triton.

Each framework and each back end runs every case. The other framework and back-end pairs run one case per operator,
and the compiled modes add the special values. VICINAL_CONFORMANCE=all runs every case in every combination.
"""

import os
import re

import jax
import pytest

import vicinal as vc
from tests.conformance import CASES, RECORDED, Jax, NumPy, TensorFlow, Torch, check_case
from vicinal.frameworks import FUNCTIONS
from vicinal.frameworks.jax import execution

EAGER = {"numpy": NumPy(), "torch": Torch(), "jax": Jax(), "tensorflow": TensorFlow()}
TRACED = {"jax.jit": Jax(jit=True), "tf.function": TensorFlow(graph=True), "xla": TensorFlow(jit_compile=True)}
EACH_OPERATOR = list({case.operator: case for case in CASES}.values())
SPECIAL = [
    case
    for case in CASES
    if re.match(r"tie|first-nan|masked|empty-window$|saturation-uint\d\d$|exact-top-hat-u|knn$", case.id)
]


def _select_cases(subset):
    return CASES if os.environ.get("VICINAL_CONFORMANCE") == "all" else subset


def _generate_runs():
    for name in EAGER:
        for backend in ("cpu", "reference", "torch", "tensorflow"):
            needs_all_cases = name == "numpy" or backend == "cpu"
            yield from ((name, backend, case) for case in (CASES if needs_all_cases else _select_cases(EACH_OPERATOR)))
    for name in TRACED:
        yield from ((name, None, case) for case in _select_cases(EACH_OPERATOR + SPECIAL))


def _check_or_expect_error(case, driver):
    if case.is_traceable or not driver.is_tracing:
        check_case(case, driver)
    else:
        with pytest.raises(ValueError, match="being traced"):
            check_case(case, driver)


def test_cases_cover_every_vector_and_operator():
    assert len(RECORDED) == 263
    assert {case.operator for case in CASES} == (FUNCTIONS.keys() & set(vc.__all__)) - {
        "ball",
        "box",
        "diamond",
        "disk",
    }


@pytest.mark.parametrize(
    ("framework", "name", "case"), list(_generate_runs()), ids=lambda value: getattr(value, "id", value)
)
def test_case(framework, name, case):
    with vc.use_backend(name):
        _check_or_expect_error(case, (EAGER | TRACED)[framework])


@pytest.fixture(scope="class")
def accelerator_lowering():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(execution, "run_on_cpu", execution.run_on_accelerator)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.usefixtures("accelerator_lowering")
class TestJaxAcceleratorLowering:
    @pytest.mark.parametrize("case", _select_cases(EACH_OPERATOR + SPECIAL), ids=lambda case: case.id)
    def test_case(self, case):
        _check_or_expect_error(case, TRACED["jax.jit"])
