import platform
import shutil

import numpy as np
import pytest

from tests.support.arrays import make_normal
from tests.support.processes import ROOT, start_python, wait_for_output
from vicinal.kernels.cpu.compiler.jit import Offsets, Pointer, call
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.primitives.gemm import bind_gemm, get_panel_width

CALL = "import vicinal as vc; print(vc.flex_pool([[1.0], [5.0], [3.0]], [[0, 2], [1, 0]]).ravel().tolist())"
RESULT = "[3.0, 5.0]"


def read_cache_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_importing_loads_no_framework_and_no_compiler():
    code = (
        "import sys, vicinal; print([name for name in ('torch', 'numba', 'llvmlite', 'typer') if name in sys.modules])"
    )
    assert wait_for_output(start_python(code)) == "[]"


def test_concurrent_processes_populate_a_reusable_cache(tmp_path):
    processes = [start_python(CALL, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(3)]
    assert [wait_for_output(process) for process in processes] == [RESULT] * 3
    no_compiler = "from vicinal.kernels.cpu.compiler import jit; jit._build = None; "
    assert wait_for_output(start_python(no_compiler + CALL, NUMBA_CACHE_DIR=str(tmp_path))) == RESULT


def test_keyboard_interrupt_during_compilation_is_raised_and_recoverable(tmp_path):
    code = f"""
import signal, numba.core.codegen as codegen
signal.signal(signal.SIGINT, signal.default_int_handler)
original_hook = codegen.CPUCodeLibrary._object_compiled_hook.__func__
def hook(library, module, code):
    signal.raise_signal(signal.SIGINT)
    original_hook(library, module, code)
codegen.CPUCodeLibrary._object_compiled_hook = classmethod(hook)
for attempt in range(99):
    try:
        {CALL}
        break
    except KeyboardInterrupt:
        pass
print(attempt > 0)
"""
    assert wait_for_output(start_python(code, NUMBA_CACHE_DIR=str(tmp_path))) == f"{RESULT}\nTrue"


def test_corrupt_cache_is_rebuilt(tmp_path):
    wait_for_output(start_python(CALL, NUMBA_CACHE_DIR=str(tmp_path)))
    intact = read_cache_files(tmp_path)
    first, *others = intact.values()
    corruptions = [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:900] + b"\xff" * 9 + data[909:],
    ]
    for corrupt in [*corruptions, lambda data: others[0] if data == first else first]:
        for path, data in intact.items():
            path.write_bytes(corrupt(data))
        assert wait_for_output(start_python(CALL, NUMBA_CACHE_DIR=str(tmp_path))) == RESULT
        assert all(data != corrupt(intact[path]) for path, data in read_cache_files(tmp_path).items())


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize(
    ("module", "old", "new", "expected"),
    [
        (
            "ops/activation.py",
            "slope: float = 0.0\n    cap: float = math.inf",
            "cap: float = math.inf\n    slope: float = 0.0",
            "[0.0, 6.0]",
        ),
        ("kernels/cpu/primitives/epilogue.py", "rectifier.cap", "(rectifier.cap + 1)", "[0.0, 7.0]"),
    ],
    ids=["record", "kernel"],
)
def test_changed_sources_are_recompiled(module, old, new, expected, is_zipped, tmp_path):
    code = (
        "import vicinal as vc; print((vc.conv1d([[-1.0], [9.0]], [[[1.0]]], activation='relu6') + 0).ravel().tolist())"
    )

    def run_version(name):
        source = tmp_path / "source"
        path = shutil.make_archive(tmp_path / name, "zip", source) if is_zipped else source
        environment = {"PYTHONPATH": str(path), "PYTHONDONTWRITEBYTECODE": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
        return wait_for_output(start_python(code, **environment))

    package = shutil.copytree(ROOT / "src/vicinal", tmp_path / "source/vicinal", ignore=shutil.ignore_patterns("*.pyc"))
    assert run_version("old") == "[0.0, 6.0]"
    (package / module).write_text((package / module).read_text().replace(old, new))
    assert run_version("new") == expected
    assert len(list((tmp_path / "vicinal").iterdir())) == 2


def test_disabled_jit_is_reported(tmp_path):
    errors = start_python(CALL, NUMBA_DISABLE_JIT="1", NUMBA_CACHE_DIR=str(tmp_path)).communicate()[1]
    assert "RuntimeError: NUMBA_DISABLE_JIT is set" in errors


def test_unwritable_cache_directory_causes_no_warning(tmp_path):
    (tmp_path / "file").touch()
    invalid_path = str(tmp_path / "file" / "cache")
    for environment in (
        {"NUMBA_CACHE_DIR": invalid_path},
        {"NUMBA_CACHE_DIR": "", "HOME": invalid_path, "XDG_CACHE_HOME": invalid_path},
    ):
        assert start_python(CALL, **environment).communicate() == (RESULT + "\n", "")


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86 processors")
@pytest.mark.parametrize(
    ("name", "cpu", "features"), [("AVX2", "haswell", "+avx2,+fma"), ("128-bit", "x86-64", "+sse2")]
)
def test_other_vector_widths(name, cpu, features):
    code = """
import numpy as np
from tests.support.guard_pages import use_guard_pages
from tests.support.arrays import make_normal
from tests.support.assertions import assert_matches_reference
from tests.functional.test_arrays import CALLS, make_planar
from tests.kernels.cpu.test_properties import check_family, make_flat_call, make_knn_call, make_sampling_call
from vicinal.kernels.cpu.compiler.target import TARGET
for f, shapes in CALLS.values():
    for convert in (np.asarray, make_planar):
        with use_guard_pages(at_end=True):
            assert_matches_reference(f, [convert(make_normal(*shape)) for shape in shapes], 1e-5)
for family in (make_flat_call, make_sampling_call, make_knn_call):
    for seed in range(3):
        check_family(family, seed)
print(TARGET.name)
"""
    assert (
        wait_for_output(start_python(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features, PYTHONWARNINGS="")) == name
    )


def _run_gemm(task: int, a: Pointer, b: Pointer, c: Pointer, tables: Offsets, multiply, sizes):
    max_size = max(sizes)
    call(multiply, (a, tables, tables + max_size), (b, tables + 2 * max_size), (c, tables + 3 * max_size), sizes, 1)


@pytest.mark.parametrize("column_count", [1, 16, 33, 64, 100, 200])
@pytest.mark.parametrize("row_count", [1, 3, 7, 20])
def test_gemm_micro_kernel(row_count, column_count):
    dtype = np.dtype(np.float32)
    a = make_normal(row_count, 5)
    b = make_normal(5, column_count + get_panel_width(dtype, column_count))
    c = make_normal(row_count, column_count + 3)
    expected = c.copy()
    expected[:, :column_count] += a @ b[:, :column_count]
    sizes = row_count, 5, column_count
    tables = np.outer([5, 1, b.shape[1], c.shape[1]], np.arange(max(sizes)))
    multiply = bind_gemm(dtype, column_count)
    KernelLaunch(_run_gemm, dtype, task_count=1, cost=1, multiply=multiply, sizes=sizes)(a, b, c, tables)
    np.testing.assert_allclose(c, expected, atol=1e-5)
