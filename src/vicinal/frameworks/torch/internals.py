"""The private interfaces of PyTorch that the adapter needs, where PyTorch has no public equivalent."""

import pkgutil
from typing import Any

import torch
from torch.autograd import forward_ad

_TESTED_VERSIONS = "2.10 to 2.14"


def get_internal(name: str) -> Any:
    """The object that `name` refers to, as "module:attribute"."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"vicinal needs {name.replace(':', '.')}, which torch {torch.__version__} does not have; "
            f"vicinal is tested with torch {_TESTED_VERSIONS}"
        ) from error


count_dispatch_modes = get_internal("torch._C:_len_torch_dispatch_stack")
get_dispatch_modes = get_internal("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
get_function_modes = get_internal("torch.overrides:_get_current_function_mode_stack")
is_subclass_dispatch_enabled = get_internal("torch._C:_is_torch_function_enabled")
DeviceContext = get_internal("torch.utils._device:DeviceContext")
dispatch_below_autograd = get_internal("torch._C:_AutoDispatchBelowAutograd")

is_jit_tracing = get_internal("torch._C:_is_tracing")
is_any_autocast_enabled = get_internal("torch._C:_is_any_autocast_enabled")
disable_autocast = get_internal("torch._C:_DisableAutocast")
allocate_cpu_tensor = get_internal("torch._C._dynamo.guards:_empty_strided_cpu")
reinterpret_tensor = get_internal("torch._C._dynamo.guards:_reinterpret_tensor")

FakeTensor = get_internal("torch._subclasses.fake_tensor:FakeTensor")
FunctionalTensor = get_internal("torch._subclasses.functional_tensor:FunctionalTensor")
is_fake = get_internal("torch._subclasses.fake_tensor:is_fake")
is_legacy_batched = get_internal("torch._C:_functorch.is_legacy_batchedtensor")
get_storage_use_count = get_internal("torch._C:_storage_Use_Count")

ConvBackend = get_internal("torch._C:_ConvBackend")
select_conv_backend = get_internal("torch._C:_select_conv_backend")
is_onednn_enabled = get_internal("torch._C:_get_mkldnn_enabled")
is_nnpack_enabled = get_internal("torch._C:_get_nnpack_enabled")
get_conv_memory_format = get_internal("torch._C:_conv_determine_backend_memory_format")

GLOBAL_HOOKS = [
    get_internal(f"torch.nn.modules.module:_global_{name}_hooks")
    for name in ("forward", "forward_pre", "backward", "backward_pre")
]

set_forward_grad_enabled = get_internal("torch.autograd.forward_ad:_set_fwd_grad_enabled")
_are_transforms_active = get_internal("torch._C:_are_functorch_transforms_active")

# These are read where they are used, since their values depend on the object or the time.
for _name in (
    "torch.autograd.forward_ad:_current_level",
    "torch:UntypedStorage._cdata",
    "torch.nn:Module._call_impl",
    "torch.nn:Module._replicate_for_data_parallel",
):
    get_internal(_name)


def get_native_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` without its Python wrapper, which only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def get_onednn_half_support() -> tuple[bool, bool]:
    """Whether oneDNN takes bfloat16 and float16 on this processor, natively or by emulation."""
    if not torch.backends.mkldnn.is_available():
        return False, False
    return torch.ops.mkldnn._is_mkldnn_bf16_supported(), torch.ops.mkldnn._is_mkldnn_fp16_supported()


def has_cpu_feature(name: str) -> bool:
    """`name` is a key of `torch.cpu.get_capabilities`, which torch 2.10 lacks."""
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities().get(name, False)
    return get_internal(f"torch.cpu:_is_{name.removesuffix('_f')}_supported")()


def is_transformed() -> bool:
    """Whether forward mode or `torch.func` is active, which `requires_grad` does not show."""
    return forward_ad._current_level >= 0 or _are_transforms_active()
