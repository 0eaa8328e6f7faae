"""Adapters that let one test run on NumPy arrays and on PyTorch tensors."""

import numpy as np
import torch

import vicinal as vc


class NumPy:
    array = staticmethod(np.asarray)

    @staticmethod
    def value_and_grads(f, arrays, dy=None):
        return vc.value_and_grads(f)(arrays, dy)


class Torch:
    array = staticmethod(torch.tensor)

    @staticmethod
    def value_and_grads(f, arrays, dy=None):
        leaves = [torch.tensor(array.copy(), requires_grad=True) for array in arrays]
        y = f(*leaves)
        gradients = torch.autograd.grad(y, leaves, torch.ones_like(y) if dy is None else torch.tensor(dy.copy()))
        return y.detach().numpy(), [gradient.numpy() for gradient in gradients]
