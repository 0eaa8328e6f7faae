"""An operator that keeps an interpolation in one node, where tracing would decompose it into dozens."""

import torch
import torch.nn.functional as F

from vicinal.frameworks.torch.library import LIBRARY

LIBRARY.define("interpolate(Tensor x, SymInt[]? size, float[]? scale, str mode, bool? align_corners) -> Tensor")
LIBRARY.impl("interpolate", F.interpolate, "CompositeExplicitAutograd")
torch.library.register_fake("vicinal::interpolate", F.interpolate, lib=LIBRARY)

INTERPOLATE = torch.ops.vicinal.interpolate.default
