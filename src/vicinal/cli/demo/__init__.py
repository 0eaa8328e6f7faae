"""`vicinal demo`."""

from pathlib import Path

from PIL.PngImagePlugin import PngImageFile
from rich.console import Console
from rich.progress import Progress

from vicinal.atomic import write_atomically
from vicinal.cli.demo import cloud, denoiser, picture
from vicinal.files.output import check_target

_SOFTWARE = "vicinal demo"  # in the PNG's metadata


def run_demo(output_directory: Path, steps: int, overwrite: bool) -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    target = output_directory / "demo.png"
    check_target(target, [], overwrite=overwrite or _is_demo_output(target))
    with write_atomically(target) as temporary_path:
        console.print("1/3 Training a convolution and morphology network. The first run compiles its kernels.")
        network = denoiser.Network()
        with Progress(console=console) as progress:
            task = progress.add_task("compiling", total=steps)
            for step, psnr in enumerate(network.train(steps), 1):
                progress.update(task, completed=step, description=f"{psnr:.1f} dB")
                if not console.is_terminal and step % max(1, steps // 5) == 0:
                    console.print(f"    step {step} of {steps}: {psnr:.1f} dB")
        evaluation = denoiser.evaluate_on_unseen_photograph(network)
        console.print("    PSNR on a photograph it has not seen:")
        for name, image in evaluation.images.items():
            console.print(f"      {name:22}{evaluation.compute_psnr(image):.1f} dB")

        console.print("2/3 Searching and filtering the point cloud of a stereo pair.")
        filtered = cloud.filter_stereo_pair()
        console.print(f"    {len(filtered.positions):,} points, {cloud.NEIGHBOR_COUNT} neighbours each:")
        for name, milliseconds in filtered.milliseconds.items():
            console.print(f"      {name:22}{milliseconds:.1f} ms")

        console.print("3/3 Drawing.")
        picture.draw_figure(evaluation, filtered).savefig(temporary_path, metadata={"Software": _SOFTWARE})
    console.print(f"Wrote {target}")


def _is_demo_output(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return PngImageFile(file).info.get("Software") == _SOFTWARE
    except (OSError, SyntaxError):  # Pillow raises SyntaxError for another format
        return False
