"""Splits kernels into tasks and runs them on threads."""
