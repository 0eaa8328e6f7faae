"""The commands. Each imports what it needs when it runs, so that `--help` is fast."""

import platform
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

import vicinal as vc
from vicinal.cli.morph import morph
from vicinal.cli.points import segment, train
from vicinal.extras import require_extra
from vicinal.runtime import registry, triton_support

app = typer.Typer(help="Fast, differentiable neighbourhood operators.", no_args_is_help=True, add_completion=False)
for command in (morph, train, segment):
    app.command()(command)


@app.command()
@require_extra("cli")
def demo(
    out: Annotated[Path, typer.Option(help="The output directory, for demo.png.")] = Path("vicinal-demo"),
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 4000,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a demo.png from another program.")] = False,
) -> None:
    """Train a denoiser on photographs, filter a real point cloud, and draw both."""
    from vicinal.cli.demo import run_demo

    run_demo(out, steps, overwrite)


@app.command()
def info() -> None:
    """Print versions, vector width, threads, back ends, GPUs and the cache directory."""
    from vicinal.kernels.cpu.compiler import cache
    from vicinal.kernels.cpu.compiler.target import TARGET

    properties = {"vicinal": vc.__version__, "python": platform.python_version()}
    for package in ("numpy", "numba", "llvmlite", "autograd", "torch", "triton", "jax", "tensorflow"):
        properties[package] = next(
            (distribution.version for distribution in metadata.distributions(name=package)), "not installed"
        )
    properties |= {
        "vector width": f"{8 * TARGET.vector_bytes} bits ({TARGET.name})",
        "threads": str(vc.get_num_threads()),
        "back ends": ", ".join(vc.available_backends()),
        **{f"no {name}": reason for name, reason in registry.get_unavailable_backends().items()},
        **_describe_gpus(),
        "cache directory": str(cache.get_cache_directory()),
    }
    for name, value in properties.items():
        typer.echo(f"{name:16} {value}")


def _describe_gpus() -> dict[str, str]:
    """Each GPU's name and default back end, with the reason if that is not "triton"."""
    if not find_spec("torch"):
        return {}
    import torch

    descriptions = {}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        reason = triton_support.get_device_unavailable_reason(device := f"cuda:{index}")
        default = f'"torch" back end, since {reason}' if reason else '"triton" back end'
        descriptions[device] = f"{torch.cuda.get_device_name(index)}: {default}"
    return descriptions
