"""The networks. All but RegNet and the U-Nets have pretrained weights, from huggingface.co."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import timm
import torch
from huggingface_hub import hf_hub_download
from monai.networks.nets import BasicUNet
from safetensors import safe_open
from torch import nn

from benchmarks.network_steps import make_input


class Architecture(NamedTuple):
    make_model: Callable
    sample_shape: tuple
    is_held_out: bool = False  # from the tuning of the kernels


class UNet(nn.Module):
    """Ronneberger et al. (2015), with padding and batch norms."""

    def __init__(self, dims, input_channels, widths):
        super().__init__()
        convolution, transposed, norm, pool = (
            getattr(nn, f"{name}{dims}d") for name in ("Conv", "ConvTranspose", "BatchNorm", "MaxPool")
        )

        def make_block(inputs, outputs):
            first, second = (convolution(size, outputs, 3, padding=1, bias=False) for size in (inputs, outputs))
            return nn.Sequential(first, norm(outputs), nn.ReLU(True), second, norm(outputs), nn.ReLU(True))

        self.encoders = nn.ModuleList(map(make_block, (input_channels, *widths), widths))
        self.upsamplers = nn.ModuleList(transposed(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.decoders = nn.ModuleList(make_block(2 * width, width) for width in widths[-2::-1])
        self.pool, self.head = pool(2), convolution(widths[0], 2, 1)

    def forward(self, x):
        skips = [self.encoders[0](x)]
        for encoder in self.encoders[1:]:
            skips.append(encoder(self.pool(skips[-1])))
        x = skips.pop()
        for upsampler, decoder in zip(self.upsamplers, self.decoders):
            x = decoder(torch.cat([skips.pop(), upsampler(x)], 1))
        return self.head(x)


def calibrate_batch_norms(model, sample_shape):
    """Gives an untrained model's activations a realistic scale."""
    torch.optim.swa_utils.update_bn([make_input(2, sample_shape)], model)
    return model


def load_wav2vec2_encoder():
    """The convolutional feature encoder of facebook/wav2vec2-base-960h."""
    weights, layers = safe_open(hf_hub_download("facebook/wav2vec2-base-960h", "model.safetensors"), "pt"), []

    def load_parameters(layer, name):
        prefix = f"wav2vec2.feature_extractor.conv_layers.{name}"
        layer.load_state_dict({key: weights.get_tensor(f"{prefix}.{key}") for key in layer.state_dict()})
        return layer

    for index, (taps, stride) in enumerate([(10, 5), *[(3, 2)] * 4, *[(2, 2)] * 2]):
        layers.append(load_parameters(nn.Conv1d(512 if index else 1, 512, taps, stride, bias=False), f"{index}.conv"))
        layers += [nn.GELU()] if index else [load_parameters(nn.GroupNorm(512, 512), "0.layer_norm"), nn.GELU()]
    return nn.Sequential(*layers)


def _make_untrained(make_model, sample_shape):
    return Architecture(lambda: calibrate_batch_norms(make_model(), sample_shape), sample_shape)


def _from_timm(name, is_held_out=False):
    return Architecture(functools.partial(timm.create_model, name, pretrained=True), (3, 224, 224), is_held_out)


ARCHITECTURES = {
    "ResNet-18": _from_timm("resnet18.a1_in1k"),
    "ResNet-50": _from_timm("resnet50.a1_in1k"),
    "MobileNetV2": _from_timm("mobilenetv2_100.ra_in1k"),
    "EfficientNet-B0": _from_timm("efficientnet_b0.ra_in1k"),
    "ConvNeXt-T": _from_timm("convnext_tiny.in12k_ft_in1k"),
    "RegNetY-400MF": _make_untrained(lambda: timm.create_model("regnety_004", zero_init_last=False), (3, 224, 224)),
    "2-D U-Net": _make_untrained(lambda: UNet(2, 3, (32, 64, 128, 256)), (3, 192, 192)),
    "3-D U-Net": _make_untrained(lambda: UNet(3, 1, (16, 32, 64, 128)), (1, 48, 48, 48)),
    "MobileNetV3-L": _from_timm("mobilenetv3_large_100.ra_in1k", is_held_out=True),
    "MONAI 3-D U-Net": Architecture(BasicUNet, (1, 32, 48, 48), is_held_out=True),
    "wav2vec 2.0 encoder": Architecture(load_wav2vec2_encoder, (1, 16_000), is_held_out=True),
}


def load_model(name):
    torch.manual_seed(0)
    return ARCHITECTURES[name].make_model().eval()
