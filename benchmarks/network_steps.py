"""The inputs and the timed steps of whole networks."""

import torch
from skimage import data, transform

IMAGE_NAMES = ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "retina", "immunohistochemistry")


def make_input(batch_size, sample_shape):
    """Normalized photographs for an RGB image, and noise otherwise."""
    if len(sample_shape) != 3:
        return torch.randn(batch_size, *sample_shape)
    images = [getattr(data, IMAGE_NAMES[index % len(IMAGE_NAMES)])() for index in range(batch_size)]
    images = torch.stack([torch.tensor(transform.resize(image, sample_shape[1:])) for image in images]).float()
    return ((images - torch.tensor([0.485, 0.456, 0.406])) / 0.225).permute(0, 3, 1, 2).contiguous()


def make_inference_step(model, x, dtype="float32"):
    def run_inference():
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            return model(x)

    return run_inference


def make_training_step(model, x, dtype="float32"):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-6, momentum=0.9)

    def train_step():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()

    return train_step
