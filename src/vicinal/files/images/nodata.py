"""Finding no-data pixels, and marking them in a result."""

from dataclasses import replace
from decimal import Decimal, InvalidOperation

import numpy as np

from vicinal.files.images.image import Image

_MAX_CANDIDATE_COUNT = 2**16


def parse_nodata(text: str, dtype: np.dtype) -> np.generic:
    try:
        number = Decimal(text)  # a float would round 64-bit integers
        if dtype.kind == "f":
            with np.errstate(over="raise"):
                return dtype.type(float(number))
        minimum, maximum = _get_integer_range(dtype)
        if minimum <= number <= maximum and number == int(number):
            return dtype.type(int(number))
    except (InvalidOperation, FloatingPointError):
        pass
    raise ValueError(f"the no-data value {text} is not a {dtype.name} value")


def match_nodata(pixels: np.ndarray, nodata: np.generic | None) -> np.ndarray:
    if nodata is None:
        return np.zeros(pixels.shape, bool)
    return np.isnan(pixels) if np.isnan(nodata) else pixels == nodata


def find_invalid_pixels(image: Image) -> np.ndarray | None:
    """A boolean array in the shape of `image.pixels`, or None if the image declares no no-data."""
    if image.nodata is None and image.mask is None and not image.alpha_is_mask:
        return None
    invalid = match_nodata(image.pixels, image.nodata)
    if image.mask is not None:
        invalid |= image.mask
    if image.alpha_is_mask:
        invalid |= image.pixels[..., -1:] == 0
    return invalid


def mark_invalid_pixels(
    image: Image, invalid: np.ndarray, copied_bands: list[int], format_name: str, *, value_is_optional: bool
) -> Image:
    """Return `image` with a no-data value or a mask that `format_name` can store and that marks no valid pixel.

    Args:
        image: Filtered pixels with the input's `nodata` and `mask`. A valid difference may equal `nodata`.
        invalid: The input's no-data pixels.
        copied_bands: The bands that were not filtered.
        format_name: The output's format.
        value_is_optional: The input file had no no-data value, so an output without one loses nothing.
    """
    bands = [band for band in range(image.band_count) if band not in copied_bands]
    matches, band_mask = match_nodata(image.pixels, image.nodata)[..., bands], invalid[..., bands]
    pixel_mask = np.all(band_mask, axis=-1)[..., None]
    masked_image = replace(image, nodata=None, mask=pixel_mask if pixel_mask.any() else None)
    if format_name == "TIFF":
        has_collision = (matches & ~band_mask).any()
        # An internal mask is one page for all bands, which ImageJ and OME readers would take for a slice.
        supports_mask = not image.stack_axes and image.tiff.description_format not in ("imagej", "ome")
        if not has_collision and (image.mask is None or (supports_mask and image.mask.shape[-1] == 1)):
            return image
        if supports_mask and (band_mask == pixel_mask).all():
            return masked_image if has_collision else replace(masked_image, nodata=image.nodata)
        if not supports_mask and value_is_optional and image.mask is None:
            return replace(image, nodata=None)
    else:
        has_collision = (matches.all(-1, keepdims=True) & ~pixel_mask).any()  # a transparent colour matches all bands
        if not has_collision and image.mask is None:
            return image
        if image.palette is None or masked_image.mask is None:
            return masked_image
    nodata = _find_unused_value(image, image.pixels[..., bands][~band_mask])
    pixels = image.pixels.copy()
    pixels[..., bands] = np.where(band_mask, nodata, pixels[..., bands])
    return replace(image, pixels=pixels, nodata=nodata, mask=None)


def _find_unused_value(image: Image, valid_values: np.ndarray) -> np.generic:
    dtype = valid_values.dtype
    if image.nodata is not None and not match_nodata(valid_values, image.nodata).any():
        return image.nodata
    if dtype.kind == "f":
        return np.finfo(dtype).min if np.isnan(valid_values).any() else dtype.type(np.nan)
    minimum, maximum = _get_integer_range(dtype)
    maximum = min(maximum, 2 ** image.tiff.options.get("bitspersample", 64) - 1)
    # Differences are non-negative and mostly small.
    values = range(minimum, maximum + 1) if minimum else range(maximum, -1, -1)
    candidates = np.array(values[:_MAX_CANDIDATE_COUNT], dtype)
    unused = candidates[~np.isin(candidates, valid_values)]
    if not unused.size:
        raise ValueError(
            f"valid results use every {dtype.name} value, so none can mark no-data; convert the input to a wider dtype"
        )
    return unused[0]


def _get_integer_range(dtype: np.dtype) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
