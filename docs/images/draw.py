"""Draws the figures of docs/morphology.md: python docs/images/draw.py"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from skimage import data

import vicinal as vc

MARGIN, CAPTION_HEIGHT = 8, 22


def save_grid(name, panels, column_count):
    """Save equally sized greyscale panels, with their captions, as one image."""
    height, width = np.add(next(iter(panels.values())).shape, (CAPTION_HEIGHT + MARGIN, MARGIN))
    canvas = Image.new("L", (column_count * width + MARGIN, -(-len(panels) // column_count) * height), 255)
    for index, (caption, panel) in enumerate(panels.items()):
        left, top = index % column_count * width + MARGIN, index // column_count * height
        ImageDraw.Draw(canvas).text((left, top + 4), caption, 0, ImageFont.load_default(14))
        canvas.paste(Image.fromarray(panel).convert("L"), (left, top + CAPTION_HEIGHT))
    canvas.point(lambda grey: grey // 8 * 255 // 31).save(Path(__file__).with_name(name), optimize=True)


def render_footprint(footprint):
    cells = np.pad(footprint, [((13 - size) // 2,) for size in footprint.shape])
    return np.kron(np.where(cells, 255, 70), np.pad(np.ones((9, 9)), (0, 1))).astype(np.uint8)


coins = data.coins()[95:235, 10:190]
functions = vc.dilation2d, vc.erosion2d, vc.morphological_gradient, vc.opening, vc.closing, vc.top_hat, vc.black_hat
save_grid("operators.png", {"x": coins} | {f.__name__: f(coins, vc.disk(3)) for f in functions}, 4)

footprints = {
    "box(5, 9)": vc.box(5, 9),
    "disk(5)": vc.disk(5),
    "diamond(5)": vc.diamond(5),
    "ball(5)[2]": vc.ball(5)[2],
}
save_grid("footprints.png", {caption: render_footprint(footprint) for caption, footprint in footprints.items()}, 4)

horse = ~data.horse()[::2, ::2]
skeletons = {f"{count} iterations": vc.soft_skeleton(horse, count, spatial_dims=2) for count in (5, 40)}
save_grid("skeleton.png", {"x": horse} | skeletons, 3)
