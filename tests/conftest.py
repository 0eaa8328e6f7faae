import collections
import contextlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import vicinal as vc
from tests.support.frameworks import NumPy, Torch
from tests.support.replay import verify_replay

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=3000, derandomize=False)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--verify-replay", action="store_true", help="also replay each op, and list the unrecordable ones")


_replay_failures = collections.Counter()


@pytest.fixture(autouse=True)
def optional_replay_check(request):
    with verify_replay() if request.config.option.verify_replay else contextlib.nullcontext([]) as failures:
        yield
    _replay_failures.update(failures)


def pytest_terminal_summary(terminalreporter):
    for (op, reason), count in _replay_failures.most_common(30):
        terminalreporter.write_line(f"not recordable, {count} calls: {op}: {reason}")


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    with vc.use_backend(request.param):
        yield request.param


@pytest.fixture(params=[NumPy, Torch], ids=["numpy", "torch"])
def framework(request):
    return request.param


@pytest.fixture
def restore_thread_count():
    before = vc.get_num_threads()
    yield
    vc.set_num_threads(before)
