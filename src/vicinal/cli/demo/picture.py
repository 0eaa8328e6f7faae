"""The demo's figure."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from vicinal.cli.demo.cloud import NEIGHBOR_COUNT, FilteredCloud
from vicinal.cli.demo.denoiser import NOISE_FRACTION, Evaluation

_CROP = np.s_[30:230, 90:390]
_VIEW_ANGLE = np.radians(14)


def draw_figure(evaluation: Evaluation, cloud: FilteredCloud) -> Figure:
    figure = Figure(figsize=(13, 7.6), dpi=110, layout="constrained")
    rows = figure.add_gridspec(2)
    top, bottom = figure.add_subfigure(rows[0]), figure.add_subfigure(rows[1])
    top.suptitle(
        f"A convolution and morphology network denoises an unseen photograph ({NOISE_FRACTION:.0%} of pixels lost)",
        weight="bold",
    )
    for axes, (name, image) in zip(top.subplots(1, 3), evaluation.images.items()):
        axes.imshow(image[_CROP], cmap="gray", vmin=0, vmax=1)
        axes.set_title(f"{name.capitalize()}\nPSNR {evaluation.compute_psnr(image):.1f} dB (higher is better)")
        axes.set_axis_off()

    bottom.suptitle(
        f"Flex operators look at each point's {NEIGHBOR_COUNT} nearest neighbours in 3-D "
        f"({len(cloud.positions):,} points in {sum(cloud.milliseconds.values()):.0f} ms, search included)",
        weight="bold",
    )
    panels = {
        "Point cloud from a stereo camera,\nseen from the side": cloud.colours,
        "Flex pooling takes the brightest:\nhighlights grow along surfaces": cloud.brightest,
        "A flex convolution takes the slope:\nedges light up": colormaps["inferno"](7 * cloud.edges)[:, :3],
    }
    for axes, (title, colours) in zip(bottom.subplots(1, 3), panels.items()):
        axes.imshow(_render_cloud(cloud.positions, colours))
        axes.set_title(title)
        axes.set_axis_off()
    return figure


def _render_cloud(positions: np.ndarray, colours: np.ndarray, width: int = 520) -> np.ndarray:
    """A perspective view, rotated about the vertical axis, showing the nearest point at each pixel."""
    pivot = np.median(positions, 0)
    rotation = np.array(
        [[np.cos(_VIEW_ANGLE), 0, np.sin(_VIEW_ANGLE)], [0, 1, 0], [-np.sin(_VIEW_ANGLE), 0, np.cos(_VIEW_ANGLE)]]
    )
    x, y, z = ((positions - pivot) @ rotation + pivot).T
    screen = np.stack([-y / z, x / z])
    screen -= screen.min(1, keepdims=True)
    rows, columns = (screen * (width - 1) / screen[1].max()).astype(int)
    order = np.argsort(z)
    nearest = order[np.unique((rows * width + columns)[order], return_index=True)[1]]
    image = np.ones((rows.max() + 1, width, 3))
    image[rows[nearest], columns[nearest]] = colours[nearest]
    return image
