"""The conformance cases and the benchmark on a GPU: `python -m benchmarks.gpu`."""
