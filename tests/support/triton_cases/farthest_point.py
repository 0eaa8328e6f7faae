"""Farthest point sampling."""

import numpy as np
import torch

import vicinal as vc
from tests.support.triton_cases.meta import make_meta

ATOMIC_KERNELS = set()
EXACT_KERNELS = {"_sample_cloud", "_initialize_tile", "_accept_samples", "_update_tile"}


def run_operators():
    vc.farthest_point_sample(make_meta(1000, 3), 100)
    vc.farthest_point_sample(make_meta(500_000, 3), 2000)
    vc.farthest_point_sample(make_meta(100_000, 4, dtype=torch.float64), 2000, batch=np.repeat([0, 1], 50_000))
