"""Benchmarks of vicinal against the fastest peer libraries. Run `python -m benchmarks --help`."""
