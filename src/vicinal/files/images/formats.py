"""Reading and writing by file suffix. Codecs are imported on demand, as imports dominate a small file's run time."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from vicinal.atomic import write_atomically
from vicinal.files.images.image import UNASSOCIATED_ALPHA, Image

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".tif": "TIFF", ".tiff": "TIFF"}
_SIGNATURES = {"PNG": (b"\x89PNG",), "JPEG": (b"\xff\xd8\xff",), "TIFF": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")}
_MAX_DPI = {"PNG": 5e7, "JPEG": 65535}
_GDAL_SIDECAR_SUFFIXES = ".aux.xml", ".msk", ".ovr"


def get_format(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"the name {path} must end in one of {', '.join(_FORMATS)}")
    return _FORMATS[path.suffix.lower()]


def read_image(path: Path) -> Image:
    with path.open("rb") as file:
        signature = file.read(4)
    expected = get_format(path)
    actual = next((name for name, signatures in _SIGNATURES.items() if signature.startswith(signatures)), None)
    if actual != expected:
        raise ValueError(f"{path} is not a {expected} file" + (f" but a {actual} file; rename it" if actual else ""))
    try:
        if actual == "TIFF":
            from vicinal.files.images.tiff import read_tiff

            return read_tiff(path)
        from vicinal.files.images.png_jpeg import read_jpeg, read_png

        return read_png(path) if actual == "PNG" else read_jpeg(path)
    except ModuleNotFoundError:
        raise
    except Exception as error:  # each decoder has its own exception types
        cause = error.__cause__ or error
        raise ValueError(f"cannot read {path} as {actual}: {str(cause) or type(cause).__name__}") from error


def check_format_supports(image: Image, invalid: np.ndarray | None, path: Path) -> None:
    """Raise if the format of `path` cannot store `image`, whose no-data pixels are `invalid`."""
    format_name = get_format(path)
    if format_name == "TIFF":
        return
    is_png, dtype = format_name == "PNG", image.pixels.dtype
    dtypes = ("bool", "uint8", "uint16") if is_png else ("uint8",)
    has_transparent_palette = image.palette is not None and (image.palette[:, 3] < 65535).any()
    unsupported = {
        f"a stack of shape {image.pixels.shape[:-3]}": image.stack_axes,
        f"{dtype} pixels": dtype.name not in dtypes and image.palette is None,
        f"{image.tiff.options.get('bitspersample')}-bit pixels": "bitspersample" in image.tiff.options,
        "alpha or extra channels": not is_png and (image.extra_band_count or has_transparent_palette),
        "premultiplied alpha or extra channels": image.extra_band_count > 1
        or image.extra_samples not in ((), (UNASSOCIATED_ALPHA,)),
        "CMYK": is_png and image.photometric == "separated",
        f"a resolution of {image.dpi} dpi": max(image.dpi or [0]) > _MAX_DPI[format_name],
        "no-data pixels": not is_png and invalid is not None and invalid.any(),
    }
    for feature, is_present in unsupported.items():
        if is_present:
            raise ValueError(f"{path}: {format_name} cannot hold {feature}; write a .tif")


def convert_palette(image: Image, format_name: str) -> Image:
    """Replace indices by their colours if `format_name` cannot store the palette."""
    if image.palette is None:
        return image
    transparent = np.flatnonzero(image.palette[:, 3] < 65535)
    if format_name == "PNG" and image.pixels.dtype == np.uint8 and image.band_count == 1:
        return image
    if format_name == "TIFF":
        if not transparent.size:
            return image
        # A TIFF palette has no alpha, but GDAL shows the no-data index as transparent.
        if transparent.size == 1 and not image.palette[transparent[0], 3] and image.nodata in (None, transparent[0]):
            return replace(image, nodata=np.uint8(transparent[0]))
    colors = (image.palette[:, : 4 if transparent.size else 3] >> 8).astype(np.uint8)
    indices, alpha = image.pixels[..., :1], image.pixels[..., 1:]
    alpha = (alpha >> 8 * (alpha.itemsize - 1)).astype(np.uint8)
    pixels = np.concatenate([colors.take(indices[..., 0], axis=0, mode="clip"), alpha], axis=-1)
    mask = image.mask if image.nodata is None else indices == image.nodata
    return replace(
        image,
        pixels=pixels,
        photometric="rgb",
        extra_samples=(UNASSOCIATED_ALPHA,) * (pixels.shape[-1] - 3),
        palette=None,
        nodata=None,
        mask=mask if mask is not None and mask.any() else None,
    )


def write_image(image: Image, path: Path) -> None:
    """Write atomically. `image` must have passed `check_format_supports` and `convert_palette`."""
    format_name, replaces_file = get_format(path), path.exists()
    with write_atomically(path) as temporary_path:
        if format_name == "TIFF":
            from vicinal.files.images.tiff import write_tiff

            write_tiff(image, temporary_path)
        else:
            from vicinal.files.images.png_jpeg import write_jpeg, write_png

            (write_png if format_name == "PNG" else write_jpeg)(image, temporary_path)
    if replaces_file:  # GDAL would apply the old file's metadata, mask and overviews to the new one
        for suffix in _GDAL_SIDECAR_SUFFIXES:
            path.with_name(path.name + suffix).unlink(missing_ok=True)
