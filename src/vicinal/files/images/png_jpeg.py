"""PNG and JPEG files, through Pillow."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import PIL.Image
from PIL import JpegImagePlugin, PngImagePlugin

from vicinal.files.images.image import ORIENTATION_TAG, UNASSOCIATED_ALPHA, Image, squeeze_bands
from vicinal.files.output import ArrayFile

_PNG_HEADER_SIZE = 33  # bytes of the signature and the IHDR chunk
_MAX_JPEG_PIXELS_PER_BYTE = 512  # Huffman coding takes at least a bit for each 8 × 8 block


@contextmanager
def _disable_pixel_limit() -> Iterator[None]:
    """Pillow rejects valid images above 179 megapixels."""
    limit, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, None
    try:
        yield
    finally:
        PIL.Image.MAX_IMAGE_PIXELS = limit


def read_jpeg(path: Path) -> Image:
    with _disable_pixel_limit(), path.open("rb") as stream:
        file = JpegImagePlugin.JpegImageFile(stream)
        if file.width * file.height > _MAX_JPEG_PIXELS_PER_BYTE * path.stat().st_size:
            raise ValueError(f"it is truncated or damaged (it is too short for {file.height} × {file.width} pixels)")
        return _build_image(file, np.asarray(file))


def read_png(path: Path) -> Image:
    with _disable_pixel_limit(), path.open("rb") as stream:
        file = PngImagePlugin.PngImageFile(stream)
        if file.n_frames > 1:
            raise ValueError("it is animated; save its frames as a TIFF stack")
        # Pillow would truncate 16-bit colour to 8 bits, and accept missing rows and bad checksums.
        pixels = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
        if file.mode == "P":
            indices = np.asarray(file)
            file.apply_transparency()
            palette = np.array(file.getpalette("RGBA"), np.uint16).reshape(-1, 4) * 257
            return replace(_build_image(file, indices), photometric="palette", palette=palette)
        # The decoder turns a transparent colour, which is PNG's no-data value, into an alpha band.
        has_color_key = "transparency" in file.info
        if file.mode == "1":
            pixels = pixels > 0
        if not has_color_key or file.mode == "RGB":
            return replace(_build_image(file, pixels), alpha_is_mask=has_color_key)
        gray, alpha = np.split(pixels, [1], axis=-1)
        return replace(_build_image(file, gray), nodata=None if alpha.all() else gray.flat[alpha.argmin()])


def _build_image(file: PIL.Image.Image, pixels: np.ndarray) -> Image:
    pixels = np.atleast_3d(pixels)
    band_count = pixels.shape[-1]
    orientation = file.getexif().get(ORIENTATION_TAG, 1)  # this also reads the chunks after a PNG's pixels
    return Image(
        pixels,
        photometric="separated" if file.mode == "CMYK" else "rgb" if band_count >= 3 else "minisblack",
        extra_samples=(UNASSOCIATED_ALPHA,) if band_count in (2, 4) and file.mode != "CMYK" else (),
        orientation=orientation,
        dpi=file.info.get("dpi"),
        icc_profile=file.info.get("icc_profile"),
        exif=file.info.get("exif", b""),
    )


def write_jpeg(image: Image, path: Path) -> None:
    pixels = np.ascontiguousarray(_convert_to_minisblack(image).pixels)
    mode = {1: "L", 3: "RGB", 4: "CMYK"}[image.band_count]
    file = PIL.Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())
    with ArrayFile(path) as stream:
        file.save(stream, "JPEG", quality=95, subsampling=0, **_get_save_options(image))


def write_png(image: Image, path: Path) -> None:
    image = _convert_mask_to_alpha(_convert_to_minisblack(image))
    pixels, options = np.ascontiguousarray(squeeze_bands(image.pixels)), _get_save_options(image)
    if image.nodata is not None and image.palette is None and not image.extra_band_count:
        nodata = int(image.nodata.item())
        options["transparency"] = nodata if image.band_count == 1 else (nodata,) * 3
    with ArrayFile(path) as stream:
        if pixels.dtype == np.uint16 and image.band_count > 1:
            # Pillow writes no 16-bit colour and imagecodecs no metadata, so each supplies its chunks.
            encoded = memoryview(imagecodecs.png_encode(pixels))
            stream.write(encoded[:_PNG_HEADER_SIZE])
            for chunk_type, content, _ in PngImagePlugin.getchunks(PIL.Image.new("RGB", (1, 1)), **options):
                if chunk_type not in (b"IHDR", b"IDAT", b"IEND"):
                    PngImagePlugin.putchunk(stream, chunk_type, content)
            stream.write(encoded[_PNG_HEADER_SIZE:])
            return
        file = PIL.Image.fromarray(pixels)
        if image.palette is not None:
            palette = _build_png_palette(image, image.palette)
            file.putpalette(palette[:, :3].tobytes())
            if (palette[:, 3] < 255).any():
                options["transparency"] = palette[:, 3].tobytes().rstrip(b"\xff")
        file.save(stream, "PNG", **options)


def _build_png_palette(image: Image, palette: np.ndarray) -> np.ndarray:
    """8-bit RGBA entries for every index in use, with the no-data index transparent."""
    nodata_indices = [] if image.nodata is None else [int(image.nodata.item())]
    entries = np.full((max(len(palette) - 1, int(image.pixels.max()), *nodata_indices) + 1, 4), (0, 0, 0, 255), "u1")
    entries[: len(palette)] = palette >> 8
    entries[nodata_indices, 3] = 0
    return entries


def _convert_to_minisblack(image: Image) -> Image:
    if image.photometric != "miniswhite":
        return image
    pixels = np.concatenate([~image.pixels[..., :1], image.pixels[..., 1:]], axis=-1)
    nodata = None if image.nodata is None else np.invert(image.nodata)
    return replace(image, pixels=pixels, photometric="minisblack", nodata=nodata)


def _convert_mask_to_alpha(image: Image) -> Image:
    pixels = image.pixels
    if pixels.dtype == bool and (image.mask is not None or image.extra_band_count):  # PNG has no 1-bit alpha
        pixels = pixels * np.uint8(255)
    if image.mask is not None:
        colors, alpha = np.split(pixels, [image.band_count - image.extra_band_count], axis=-1)
        alpha = alpha if alpha.size else np.array(np.iinfo(pixels.dtype).max, pixels.dtype)
        pixels = np.concatenate([colors, alpha * ~image.mask], axis=-1)
    return replace(image, pixels=pixels, mask=None)


def _get_save_options(image: Image) -> dict[str, Any]:
    exif = PIL.Image.Exif()
    exif.load(image.exif)  # serializing it again drops the thumbnail, which shows the unfiltered image
    if image.orientation != 1:
        exif[ORIENTATION_TAG] = image.orientation
    options = {"dpi": image.dpi, "icc_profile": image.icc_profile, "exif": exif}
    return {name: value for name, value in options.items() if value}
