"""Train an edge detector with DistributedDataParallel, each process on its own strip.

torchrun --standalone --nproc-per-node 2 examples/pytorch_distributed.py
"""

import torch
import torch.distributed as dist
from skimage import data, filters

from vicinal.nn import Conv2d, Dilation2d


def train(wrap, strips, steps=30):
    """Train on `strips`, a slice of the image's 8 strips. Return the flattened parameters and each step's loss."""
    torch.manual_seed(0)
    photograph = data.camera()[::2, ::2] / 255
    images, edges = (torch.tensor(a).reshape(8, 1, 32, 256)[strips] for a in (photograph, filters.sobel(photograph)))
    model = wrap(torch.nn.Sequential(Conv2d(1, 4, 3, padding=1), Dilation2d(4, 3), Conv2d(4, 1, 1)).double())
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (model(images) - edges).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach(), losses


def main(**rendezvous):
    dist.init_process_group("gloo", **rendezvous)
    try:
        return train(torch.nn.parallel.DistributedDataParallel, slice(dist.get_rank(), None, dist.get_world_size()))
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    _, losses = main()
    print(f"loss {losses[0]:.4f} at the first step, {losses[-1]:.4f} at the last")
