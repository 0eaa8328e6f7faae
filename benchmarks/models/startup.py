"""The time to a frozen ResNet-50's first result, and the peak memory, in new processes with a warm kernel cache."""

import subprocess
import sys
import time

import timm
import torch

from benchmarks.harness import get_peak_memory


def run_model(mode):
    model, x = timm.create_model("resnet50.a1_in1k", pretrained=True).eval(), torch.randn(1, 3, 224, 224)
    start = time.perf_counter()
    if mode == "frozen":
        model = torch.compile(model, backend="vicinal", options={"freeze": True})
    with torch.no_grad():
        model(x)
        seconds = time.perf_counter() - start
        for _ in range(5):
            model(x)
    print(f"ResNet-50, {mode}: first result after {seconds:.1f} s, peak memory {get_peak_memory() >> 20} MiB")


def report_startup():
    """As a script, so that the process imports neither the other networks nor the peers."""
    for mode in ("frozen", "frozen", "eager"):  # the first run fills the cache
        code = f"import runpy; runpy.run_path({__file__!r})['run_model']({mode!r})"
        subprocess.run([sys.executable, "-c", code], check=True)
