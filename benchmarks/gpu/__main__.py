import argparse
import math
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "src"))  # so that vicinal need not be installed

DEFAULT_MINUTES = 7.5

if __name__ == "__main__":
    start_time = time.monotonic()
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description="Run the conformance cases and the benchmark on a GPU, then the CPU kernels on 1 to all cores. "
        "Under TRITON_INTERPRET=1, run on the CPU at tiny sizes: a subset of the cases, or those that --match selects.",
    )
    parser.add_argument("--match", default="", help="run only the cases whose name contains this text")
    parser.add_argument("--minutes", type=float, help=f"stop after this time (default on a GPU: {DEFAULT_MINUTES})")
    parser.add_argument("--output", type=Path, help="write the results to this JSON file, after each case")
    arguments = parser.parse_args()
    if arguments.output and (arguments.output.is_dir() or not arguments.output.parent.is_dir()):
        parser.error(f"--output is {arguments.output}; it must be a file in an existing directory")

    from benchmarks.gpu.mode import select_for_mode
    from benchmarks.gpu.phases import main

    minutes = select_for_mode(DEFAULT_MINUTES, math.inf) if arguments.minutes is None else arguments.minutes
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main(arguments.match, start_time + 60 * minutes, arguments.output))
