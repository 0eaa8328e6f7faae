"""The mapping from stored values to physical values."""

import re
from dataclasses import replace

from vicinal.files.images.image import Image

_IMAGEJ_LINEAR, _IMAGEJ_UNCALIBRATED = 0, 20  # values of ImageJ's `cf`; the linear function is c0 + c1·x
_IMAGEJ_DISPLAY_RANGE_KEYS = "min", "max", "Ranges"
_IMAGEJ_FUNCTION_KEYS = re.compile(r"cf|c\d+|vunit|zeroclip")


def has_nonlinear_calibration(image: Image) -> bool:
    function = image.tiff.description.get("cf", _IMAGEJ_UNCALIBRATED)
    return image.tiff.description_format == "imagej" and function not in (_IMAGEJ_LINEAR, _IMAGEJ_UNCALIBRATED)


def calibrate_as_difference(image: Image) -> Image:
    """Keep the scale and drop the offset, which cancels. A nonlinear function does not apply to a difference."""
    description, gdal = image.tiff.description, image.tiff.gdal
    if image.tiff.description_format == "imagej":
        description = {key: value for key, value in description.items() if key not in _IMAGEJ_DISPLAY_RANGE_KEYS}
        if has_nonlinear_calibration(image):
            description = {key: value for key, value in description.items() if not _IMAGEJ_FUNCTION_KEYS.fullmatch(key)}
        elif "c0" in description:
            description["c0"] = 0.0
    if gdal:
        # Rasters converted from netCDF repeat the offset in a tag.
        tags = [{key: value for key, value in tags.items() if key != "add_offset"} for tags in gdal.tags]
        gdal = replace(gdal, attributes=gdal.attributes | {"offsets": (0.0,) * image.band_count}, tags=tags)
    return replace(image, tiff=replace(image.tiff, description=description, gdal=gdal))
