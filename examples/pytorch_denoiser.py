"""Learn an opening and a closing that remove salt-and-pepper noise from a photograph."""

import torch
from skimage import data

from vicinal.nn import Closing2d, Opening2d


def add_noise(image):
    return torch.where(torch.rand_like(image) < 0.1, torch.rand_like(image).round(), image)


def main(steps=150):
    """Return the mean absolute error on the held-out half of the photograph, before and after training."""
    torch.manual_seed(0)
    train_image, test_image = torch.tensor(data.camera() / 255, dtype=torch.float32)[None, ::2, ::2].chunk(2, dim=2)
    model = torch.nn.Sequential(Opening2d(1, 3), Closing2d(1, 3))
    optimizer, noisy = torch.optim.Adam(model.parameters(), 0.01), add_noise(test_image)

    def compute_error(noisy, clean):
        return (model(noisy) - clean).abs().mean()

    before = compute_error(noisy, test_image).item()
    for _ in range(steps):
        optimizer.zero_grad()
        compute_error(add_noise(train_image), train_image).backward()
        optimizer.step()
    return before, compute_error(noisy, test_image).item()


if __name__ == "__main__":
    print("mean error {:.4f} with flat elements, {:.4f} with learned ones".format(*main()))
