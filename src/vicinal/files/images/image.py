"""The in-memory form of an image file."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

# By TIFF's name for the photometric interpretation.
COLOR_BAND_COUNTS = {"minisblack": 1, "miniswhite": 1, "palette": 1, "rgb": 3, "separated": 4}
UNSPECIFIED_SAMPLE, UNASSOCIATED_ALPHA = 0, 2  # values of TIFF's ExtraSamples tag
ORIENTATION_TAG = 274  # in TIFF and EXIF


@dataclass(frozen=True)
class GdalMetadata:
    attributes: dict[str, Any]  # writable attributes of a rasterio dataset
    tags: list[dict[str, str]]  # the dataset's, then each band's


@dataclass(frozen=True)
class TiffMetadata:
    """What only a TIFF file stores."""

    options: dict[str, Any] = field(default_factory=dict)  # arguments of `TiffWriter.write`
    description: dict[str, Any] = field(default_factory=dict)
    description_format: str | None = None  # "imagej", "ome" or tifffile's "shaped"
    byte_order: Any = None
    gdal: GdalMetadata | None = None

    @property
    def has_calibration_or_notes(self) -> bool:
        return bool(self.gdal or self.description.keys() - {"shape", "axes"})


@dataclass(frozen=True)
class Image:
    pixels: np.ndarray  # [*stack, Y, X, bands] as stored: `orientation` is not applied
    photometric: str
    extra_samples: tuple[int, ...] = ()  # of the last bands; a file may declare fewer than it has
    stack_axes: str = ""  # tifffile's axis codes
    palette: np.ndarray | None = None  # [entries, 4], 16-bit RGBA
    nodata: np.generic | None = None  # in the dtype of `pixels`
    mask: np.ndarray | None = None  # [Y, X, 1 or bands], true at no-data pixels; it adds to `nodata`
    alpha_is_mask: bool = False
    orientation: int = 1
    dpi: tuple[float, float] | None = None
    icc_profile: bytes | None = None
    exif: bytes = b""
    tiff: TiffMetadata = field(default_factory=TiffMetadata)

    @property
    def band_count(self) -> int:
        return self.pixels.shape[-1]

    @property
    def extra_band_count(self) -> int:
        return self.band_count - COLOR_BAND_COUNTS[self.photometric]

    @property
    def alpha_bands(self) -> list[int]:
        samples = enumerate(self.extra_samples, self.band_count - len(self.extra_samples))
        return [band for band, sample in samples if sample != UNSPECIFIED_SAMPLE]


def squeeze_bands(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., 0] if pixels.shape[-1] == 1 else pixels
