"""Kernels fill preallocated outputs from a plan, and know nothing of frameworks or autodiff."""
