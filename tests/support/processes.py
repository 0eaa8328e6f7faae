"""Subprocesses and process resource limits."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def start_python(code, **environment):
    """Run `code` in a Python subprocess, with the extra variables in `environment`."""
    warning_filters = "-Werror", "-Wignore:Conversion of an array with ndim > 0"  # from Triton 3.6's interpreter
    command, environment = [sys.executable, *warning_filters, "-c", code], os.environ | environment
    return subprocess.Popen(
        command, env=environment, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def wait_for_output(process):
    stdout, stderr = process.communicate(timeout=900)
    assert process.returncode == 0, stderr
    return stdout.strip()


@contextlib.contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: a write that extends a file beyond `max_bytes` raises OSError."""
    resource = pytest.importorskip("resource")
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
