"""TIFF files, through tifffile. What GDAL adds to the format is left to `geotiff`, which is slow to import."""

import io
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, RESUNIT

from vicinal.files.images.image import (
    COLOR_BAND_COUNTS,
    ORIENTATION_TAG,
    UNSPECIFIED_SAMPLE,
    Image,
    TiffMetadata,
    squeeze_bands,
)
from vicinal.files.images.tiff_description import read_description
from vicinal.files.output import ArrayFile

_UNITS_PER_INCH: dict[int, float] = {RESUNIT.INCH: 1, RESUNIT.CENTIMETER: 2.54}
# Copied verbatim, because a round trip through a coordinate-system library can alter them. The last holds RPCs.
_GEOREFERENCE_TAGS = 33550, 33922, 34264, 34735, 34736, 34737, 50844
_GDAL_METADATA_TAG, _GDAL_NODATA_TAG = 42112, 42113
_MAX_CLASSIC_TIFF_BYTES = 4e9


def read_tiff(path: Path) -> Image:
    with _raise_logged_errors(), tifffile.TiffFile(path) as file:
        all_series = _select_series(file)
        page = all_series[0].keyframe
        has_sidecar = _has_gdal_sidecar(path)
        has_gdal_tags = any(code in page.tags for code in (*_GEOREFERENCE_TAGS, _GDAL_METADATA_TAG, _GDAL_NODATA_TAG))
        has_mask = any(series.keyframe.is_mask for series in file.series)
        if not (has_sidecar or has_gdal_tags or has_mask or page.compression == COMPRESSION.LERC):
            return _build_image(file, page, *_read_pixels(file, all_series))

        from vicinal.files.images import geotiff

        with geotiff.open_dataset(path) as dataset:
            # tifffile reads sparse tiles and LERC's no-data as zeros; GDAL reads one page, and converts CMYK to RGB.
            is_raster = len(all_series) == 1 and all_series[0].size == page.size and page.imagedepth == 1
            if is_raster and page.photometric != PHOTOMETRIC.SEPARATED and page.dtype and page.dtype.kind != "c":
                image = _build_image(file, page, np.moveaxis(dataset.read(), 0, -1).astype(page.dtype, copy=False), "")
            else:
                image = _build_image(file, page, *_read_pixels(file, all_series))
            return geotiff.read_metadata(dataset, image, page.tags.valueof(_GDAL_NODATA_TAG), has_sidecar)


def _has_gdal_sidecar(path: Path) -> bool:
    suffixes = f"{path.suffix}.aux.xml", f"{path.suffix}.msk", f"{path.suffix}w", ".tfw", ".wld"
    return any(path.with_name(path.stem + case).exists() for suffix in suffixes for case in (suffix, suffix.upper()))


@contextmanager
def _raise_logged_errors() -> Iterator[None]:
    """tifffile has no strict mode: at a corrupt tag or page offset, it logs an error and returns fewer pages."""
    errors = []

    def record_error(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            errors.append(record.getMessage())
        return False

    tifffile.logger().addFilter(record_error)
    try:
        yield
    finally:
        tifffile.logger().removeFilter(record_error)
        if errors:
            raise ValueError(f"it is truncated or damaged ({errors[0]})")


def _select_series(file: tifffile.TiffFile) -> list[tifffile.TiffPageSeries]:
    """The full-resolution series, checked for missing data."""
    if not file.pages:
        raise ValueError("it is truncated or damaged (it has no pages)")
    later_pages = (file.pages.get(index).aspage() for index in range(1, len(file.pages)))
    has_one_image = all(page.is_reduced or page.is_mask for page in later_pages)
    if has_one_image and '"truncated"' not in file.pages.first.description:
        # Other writers copy tifffile's description when they crop a file or append overviews.
        file.is_shaped = False  # type: ignore[attr-defined]
    first, *others = file.series
    selected = [first] if has_one_image else [first, *(series for series in others if not series.keyframe.is_reduced)]
    for series in selected:
        for page in series.pages[:1] if series.dataoffset else series.pages:
            if page is None:
                raise ValueError("it is truncated or damaged (pages that its metadata lists are missing)")
            ends = [offset + size for offset, size in zip(page.dataoffsets, page.databytecounts)]
            if len(ends) < math.prod(series.keyframe.chunked) or max(ends) > page.parent.filehandle.size:
                raise ValueError(f"it is truncated or damaged (page {page.index} lacks pixel data)")
    return selected


def _read_pixels(file: tifffile.TiffFile, all_series: list[tifffile.TiffPageSeries]) -> tuple[np.ndarray, str]:
    """`Image.pixels` and `Image.stack_axes`."""
    first, *others = all_series
    page = first.keyframe
    if not others:
        pixels, axes = first.asarray().reshape(first.shape), first.axes
    elif not file.is_ome and all((other.shape, other.keyframe.hash) == (first.shape, page.hash) for other in others):
        pixels, axes = np.stack([series.asarray() for series in all_series]), "I" + first.axes  # written page by page
    else:
        raise ValueError(f"it holds {len(all_series)} separate images; save each in a file of its own")
    # A series may reshape or label its axes arbitrarily, but viewers show its pages.
    stack_rank = next(rank for rank in range(pixels.ndim + 1) if math.prod(pixels.shape[rank:]) == page.size)
    stack_shape, stack_axes = pixels.shape[:stack_rank], axes[:stack_rank]
    if {"X", "Y"} & set(stack_axes):
        raise ValueError(f"its axes are {axes}, so its pages are not its images; save it with Y and X last")
    _, depth, height, width, _ = page.shaped
    pixels = np.moveaxis(pixels.reshape(*stack_shape, *page.shaped), -5, -1)
    if file.is_imagej:  # ImageJ shows unlabelled pages as slices
        stack_axes = stack_axes.replace("I", "Z")
    stack = [(size, axis) for size, axis in zip((*stack_shape, depth), stack_axes + "Z") if size > 1]
    pixels, stack_axes = pixels.reshape(*(size for size, _ in stack), height, width, -1), "".join(a for _, a in stack)
    if file.is_imagej and set(stack_axes) <= set("TZC") and len(set(stack_axes)) == len(stack_axes):
        order = [stack_axes.index(axis) for axis in "TZC" if axis in stack_axes]  # the only order that tifffile writes
        return pixels.transpose(*order, -3, -2, -1), "".join(stack_axes[index] for index in order)
    return pixels, stack_axes


def _build_image(file: tifffile.TiffFile, page: tifffile.TiffPage, pixels: np.ndarray, stack_axes: str) -> Image:
    photometric = PHOTOMETRIC(page.photometric).name.lower()
    if photometric == "ycbcr" and page.compression == COMPRESSION.JPEG:  # the decoder has converted it
        photometric = "rgb"
    if photometric not in COLOR_BAND_COUNTS or pixels.dtype.kind not in "buif":
        raise ValueError(
            f"it holds {pixels.dtype} {photometric.upper()} pixels; convert them to real grey or RGB values"
        )
    description_format, description = read_description(file)
    options: dict[str, Any] = {
        "compression": None if page.compression == COMPRESSION.NONE else "zlib",
        "extratags": [page.tags[code].astuple() for code in _GEOREFERENCE_TAGS if code in page.tags],
        "resolution": page.resolution,
        "resolutionunit": page.resolutionunit,
        "volumetric": page.imagedepth > 1,
    }
    if page.planarconfig == PLANARCONFIG.SEPARATE and description_format != "imagej":
        options["planarconfig"] = "separate"
    palette = None
    if photometric == "palette":
        if page.colormap is None:
            raise ValueError("it is truncated or damaged (its palette is missing)")
        pixels = pixels.astype(np.uint8) if pixels.dtype == bool else pixels
        palette = np.pad(page.colormap.T, ((0, 0), (0, 1)), constant_values=65535)
    elif pixels.dtype.kind == "u" and page.bitspersample != 8 * pixels.itemsize:
        options |= {"bitspersample": page.bitspersample, "compression": None}  # tifffile cannot compress packed bits
    elif description_format == "imagej":
        options["colormap"] = page.colormap  # the lookup table of 16- and 32-bit images
    units_per_inch = _UNITS_PER_INCH.get(page.resolutionunit) if "XResolution" in page.tags else None
    return Image(
        pixels,
        photometric,
        extra_samples=tuple(page.extrasamples),
        stack_axes=stack_axes,
        palette=palette,
        orientation=page.tags.valueof(ORIENTATION_TAG, 1),
        dpi=(units_per_inch * page.resolution[0], units_per_inch * page.resolution[1]) if units_per_inch else None,
        icc_profile=page.iccprofile,
        tiff=TiffMetadata(options, description, description_format, file.byteorder),
    )


def write_tiff(image: Image, path: Path) -> None:
    with ArrayFile(path) as file:
        if image.tiff.gdal is None and not (image.palette is not None and image.extra_band_count):
            _encode_tiff(image, file)
            return
        from vicinal.files.images import geotiff

        buffer = io.BytesIO()
        _encode_tiff(image, buffer)
        geotiff.write_with_metadata(buffer, image, file)


def _encode_tiff(image: Image, file: IO[bytes]) -> None:
    options: dict[str, Any] = {"compression": "zlib", "extratags": [], "planarconfig": "contig"}
    options |= ({"resolution": image.dpi, "resolutionunit": "inch"} if image.dpi else {}) | image.tiff.options
    options["extratags"] = list(options["extratags"])
    if image.orientation != 1:
        options["extratags"].append((ORIENTATION_TAG, "H", 1, image.orientation, False))
    if image.nodata is not None:
        options["extratags"].append((_GDAL_NODATA_TAG, "s", 0, str(image.nodata.item() + 0), False))
    if image.band_count == 1:
        options["planarconfig"] = None
    if image.palette is not None and image.extra_band_count:  # tifffile cannot write it, so GDAL adds the palette
        image = replace(image, photometric="minisblack")
    elif image.palette is not None:
        entry_count = 256**image.pixels.itemsize
        options["colormap"] = np.pad(image.palette[:, :3].T, ((0, 0), (0, entry_count - len(image.palette))))
    undeclared_samples = (UNSPECIFIED_SAMPLE,) * (image.extra_band_count - len(image.extra_samples))
    pixels, metadata = _restore_axes(image, options)
    is_imagej, is_ome = (image.tiff.description_format == name for name in ("imagej", "ome"))
    is_large = pixels.nbytes > _MAX_CLASSIC_TIFF_BYTES and not is_imagej
    with tifffile.TiffWriter(
        file, bigtiff=is_large, byteorder=image.tiff.byte_order, imagej=is_imagej, ome=is_ome
    ) as writer:
        writer.write(
            pixels,
            photometric=image.photometric,
            extrasamples=undeclared_samples + image.extra_samples or None,
            iccprofile=image.icc_profile,
            metadata=metadata,
            **options,
        )
        if image.mask is not None:
            writer.write(~image.mask[..., 0], subfiletype=tifffile.FILETYPE.MASK, compression="zlib")


def _restore_axes(image: Image, options: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
    """The pixels in the input file's axis order, and the description that labels those axes."""
    pixels, axes = squeeze_bands(image.pixels), image.stack_axes + "YX" + "S" * (image.band_count > 1)
    if options["planarconfig"] == "separate":
        index = len(image.stack_axes) - options["volumetric"]
        pixels, axes = np.moveaxis(pixels, -1, index), axes[:index] + "S" + axes[index:-1]
    description = dict(image.tiff.description)
    if image.tiff.description_format == "shaped":
        shape, shaped_axes = description.pop("shape"), description.pop("axes", None)
        description.pop("truncated", None)
        if len(shape) > 1 and [size for size in shape if size > 1] == [size for size in pixels.shape if size > 1]:
            # `Image` omits axes of length 1.
            return pixels.reshape(shape), description | ({"axes": shaped_axes} if shaped_axes else {})
    return pixels, description | {"axes": axes}
