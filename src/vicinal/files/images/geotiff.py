"""What GDAL adds to TIFF, through rasterio: no-data, masks, scale, offset, band metadata and sidecar files."""

import io
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
import rasterio  # type: ignore[import-untyped]
from rasterio.enums import MaskFlags  # type: ignore[import-untyped]
from rasterio.errors import NodataShadowWarning, NotGeoreferencedWarning  # type: ignore[import-untyped]

from vicinal.files.images.image import GdalMetadata, Image
from vicinal.files.images.nodata import match_nodata, parse_nodata

_BAND_ATTRIBUTES = "scales", "offsets", "units", "descriptions", "colorinterp"
# These describe the unfiltered values, or repeat what the output stores in TIFF tags.
_DROPPED_TAG_PREFIXES = "STATISTICS_", "TIFFTAG_", "AREA_OR_POINT", "NODATA_VALUES", "_FillValue"


@contextmanager
def open_dataset(path: Path | str, mode: str = "r") -> Iterator[rasterio.DatasetReader]:
    with warnings.catch_warnings():
        for category in (NodataShadowWarning, NotGeoreferencedWarning):
            warnings.simplefilter("ignore", category)
        # An absolute path is never parsed as a URL.
        with rasterio.open(path.absolute() if isinstance(path, Path) else path, mode, driver="GTiff") as dataset:
            yield dataset


def read_metadata(dataset: rasterio.DatasetReader, image: Image, nodata_tag: str | None, has_sidecar: bool) -> Image:
    """Return `image` with the no-data and the metadata of `dataset`."""
    attributes = {name: getattr(dataset, name) for name in _BAND_ATTRIBUTES}
    if has_sidecar:  # it may hold the georeference
        attributes |= {"crs": dataset.crs, "transform": dataset.transform}
        attributes |= {"gcps": dataset.gcps} if dataset.gcps[0] and dataset.gcps[1] else {}
    tags = [
        {key: value for key, value in dataset.tags(band).items() if not key.startswith(_DROPPED_TAG_PREFIXES)}
        for band in range(dataset.count + 1)
    ]
    image = replace(
        image,
        nodata=_read_nodata(dataset, image.pixels.dtype, nodata_tag),
        tiff=replace(image.tiff, gdal=GdalMetadata(attributes, tags)),
    )
    if image.alpha_bands == [image.band_count - 1]:
        # GDAL tags the fourth of four 8-bit bands as alpha by default. A mask has one value besides 0; data has more.
        alpha = image.pixels[..., -1]
        image = replace(image, alpha_is_mask=bool(alpha.any() and ((alpha == 0) | (alpha == alpha.max())).all()))
    return replace(image, mask=_read_mask(dataset, image))


def _read_nodata(dataset: rasterio.DatasetReader, dtype: np.dtype, nodata_tag: str | None) -> np.generic | None:
    # rasterio returns a float, which rounds 64-bit integers.
    text = nodata_tag if nodata_tag and dtype.name in ("int64", "uint64") else str(dataset.nodata)
    try:
        return parse_nodata(text, dtype)
    except ValueError:  # there is none, or no pixel can equal it
        return None


def _read_mask(dataset: rasterio.DatasetReader, image: Image) -> np.ndarray | None:
    flags = dataset.mask_flag_enums
    if all(MaskFlags.all_valid in band or MaskFlags.alpha in band for band in flags):
        return None
    if MaskFlags.per_dataset in flags[0]:
        return dataset.read_masks(1)[..., None] == 0
    if image.stack_axes or dataset.count != image.band_count:
        return None
    # GDAL compares floats to the no-data value with a tolerance, which files with a rounded value rely on.
    mask = np.moveaxis(dataset.read_masks(), 0, -1) == 0
    return mask if (mask & ~match_nodata(image.pixels, image.nodata)).any() else None


def write_with_metadata(encoded: io.BytesIO, image: Image, file: IO[bytes]) -> None:
    """Copy an encoded TIFF to `file`, adding GDAL's metadata. GDAL edits it in memory, as it ignores a full disk."""
    gdal = image.tiff.gdal or GdalMetadata({}, [])
    with rasterio.Env(GDAL_PAM_ENABLED=False), rasterio.MemoryFile() as memory_file:
        encoded.seek(0)
        shutil.copyfileobj(encoded, memory_file)
        encoded.close()
        with open_dataset(memory_file.name, "r+") as dataset:
            if image.palette is not None and image.extra_band_count:
                dataset.write_colormap(1, dict(enumerate((image.palette >> 8).tolist())))
            for name, value in gdal.attributes.items():
                if value != getattr(dataset, name):
                    setattr(dataset, name, value)
            for band, tags in enumerate(gdal.tags):
                if tags:
                    dataset.update_tags(band, **tags)
        file.write(memory_file.getbuffer())
