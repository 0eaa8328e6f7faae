"""`accelerate` on a pretrained ResNet-18 (timm/resnet18.a1_in1k, from huggingface.co), on real photographs."""

import copy
from collections import OrderedDict

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

from benchmarks.harness import measure_median_times
from benchmarks.network_steps import make_input, make_training_step
from vicinal.nn import accelerate


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        stride = out_channels // in_channels
        self.conv1, self.bn1 = (
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
        )
        self.conv2, self.bn2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False), nn.BatchNorm2d(out_channels)
        shortcut = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)).relu_()


def load_pretrained_model():
    layers = OrderedDict(conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64), relu=nn.ReLU(True))
    layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
    for index, (in_channels, out_channels) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        layers[f"layer{index}"] = nn.Sequential(
            ResidualBlock(in_channels, out_channels), ResidualBlock(out_channels, out_channels)
        )
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    model = nn.Sequential(layers)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.to(memory_format=torch.channels_last)


def load_images(image_count):
    return make_input(image_count, (3, 224, 224)).to(memory_format=torch.channels_last)


def _report_speedup(label, calls):
    times = measure_median_times(calls, burst_seconds=0.5)
    print(f"{label:34} PyTorch {times['pytorch'] * 1e3:6.1f} ms, {times['pytorch'] / times['vicinal']:.2f}x")


def main():
    original = load_pretrained_model().eval()
    models = {"pytorch": original, "vicinal": accelerate(copy.deepcopy(original))}
    with torch.no_grad():
        expected, actual = (model(load_images(8)) for model in models.values())
        max_error = (expected - actual).abs().max()
        print(f"ResNet-18: logits differ by at most {max_error:.1e}; classes {actual.argmax(1).tolist()}")
        for batch in (1, 8):
            images = load_images(batch)
            _report_speedup(
                f"ResNet-18 inference, batch {batch}",
                {name: lambda m=model, x=images: m(x) for name, model in models.items()},
            )
    for batch in (4, 8, 32):
        steps = {name: make_training_step(model.train(), load_images(batch)) for name, model in models.items()}
        _report_speedup(f"ResNet-18 training step, batch {batch}", steps)
