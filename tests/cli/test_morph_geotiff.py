"""`vicinal morph` on no-data, and on files that GDAL writes and reads."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp
from rasterio.transform import Affine
from scipy import ndimage

import vicinal as vc
from tests.support.morph_command import (
    OPERATIONS,
    assert_identical,
    assert_rejected,
    dilate_colors,
    enter_temporary_directory,  # noqa: F401
    load_image,
    make_noise,
    run_morph,
)
from tests.support.processes import limit_file_size
from vicinal.cli.filtering import Operation, filter_pixels

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
GEOREFERENCE = {"crs": rasterio.CRS.from_epsg(32633), "transform": Affine(10, 0, 5e5, 0, -10, 5e6)}


def write_geotiff(x, invalid=None, **options):
    count, height, width = x.shape
    with rasterio.open("in.tif", "w", "GTiff", width, height, count, dtype=x.dtype, **GEOREFERENCE | options) as file:
        file.write(x)
        if invalid is not None:
            file.write_mask(~invalid)


def read_raster(name):
    """The pixels, the no-data pixels and the no-data value, according to GDAL."""
    with rasterio.open(name) as file:
        return file.read(), file.read_masks() == 0, file.nodata


def make_terrain(band_count=1, dtype=np.float32):
    """Values from 100 to 110, and a different set of no-data pixels for each band."""
    return (100 + make_noise(band_count, 12, 14) % 11).astype(dtype), make_noise(band_count, 12, 14, dtype=bool)


def filter_with_scipy(operation, x, invalid, footprint=None):
    """`[bands, H, W]` by `disk(1)`, or by another symmetric `footprint`."""
    options = {"footprint": vc.disk(1)[None] if footprint is None else footprint, "mode": "constant"}
    values = np.where(invalid, 0, x).astype(float)

    def dilate(x):
        return ndimage.maximum_filter(np.where(invalid, -1e9, x), cval=-1e9, **options)

    def erode(x):
        return ndimage.minimum_filter(np.where(invalid, 1e9, x), cval=1e9, **options)

    dilated, eroded = dilate(values), erode(values)
    opened, closed = dilate(eroded), erode(dilated)
    results = dilated, eroded, opened, closed, dilated - eroded, values - opened, closed - values
    return np.where(invalid, x, np.where(invalid, 0, results[OPERATIONS.index(operation)]).astype(x.dtype))


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("dtype", "nodata"), [("float32", -9999), ("float32", np.nan), ("int16", -9999), ("uint8", 255)]
)
def test_nodata_is_excluded_and_unchanged_per_band(operation, dtype, nodata):
    x, invalid = make_terrain(2, dtype)
    x[invalid] = nodata
    write_geotiff(x, nodata=nodata)
    run_morph(f"{operation} in.tif out.tif --disk 1")
    np.testing.assert_equal(read_raster("out.tif"), (filter_with_scipy(operation, x, invalid), invalid, nodata))


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("is_internal", [True, False])
def test_masked_pixels_are_excluded_and_unchanged(operation, is_internal):
    x, invalid = make_terrain(dtype=np.uint8)
    x[invalid] = make_noise(invalid.sum())
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_internal):
        write_geotiff(x, invalid[0])
        with rasterio.open("in.tif", "r+") as file:
            file.build_overviews([7])
    run_morph(f"{operation} in.tif out.tif --disk 1")
    run_morph("dilate out.tif again.tif --disk 0")
    np.testing.assert_equal(read_raster("again.tif"), (filter_with_scipy(operation, x, invalid), invalid, None))


@given(
    st.sampled_from(Operation),
    st.sampled_from([bool, np.int8, np.uint16, np.int64, np.uint64, np.float16, np.float64]),
    st.tuples(st.integers(1, 5), st.integers(1, 5)),
    st.integers(0, 99),
)
def test_nodata_border_equals_the_image_border(operation, dtype, sizes, seed):
    """Over each dtype's full range, and with even sizes."""
    x = np.random.default_rng(seed).integers(0, 256, (8, 9, 2 * np.dtype(dtype).itemsize), np.uint8)
    x = x > 127 if dtype is bool else x.view(dtype)
    invalid = np.pad(np.zeros((4, 5, 2), bool), ((2, 2), (2, 2), (0, 0)), constant_values=True)
    expected = x.copy()
    expected[2:-2, 2:-2] = filter_pixels(operation, x[2:-2, 2:-2], None, (-3, -2), vc.box(*sizes))
    assert_identical(filter_pixels(operation, x, invalid, (-3, -2), vc.box(*sizes)), expected)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_valid_result_equal_to_nodata_gets_a_mask(dtype, capsys):
    x, invalid = make_terrain(dtype=dtype)
    x[invalid] = 0
    write_geotiff(x, nodata=0)
    run_morph("top-hat in.tif out.tif --disk 1")
    expected = filter_with_scipy("top-hat", x, invalid)
    assert (expected[~invalid] == 0).any() and "marks no-data by a mask" in capsys.readouterr().err
    np.testing.assert_equal(read_raster("out.tif"), (expected, invalid, None))


@pytest.mark.parametrize(("dtype", "new_nodata"), [("uint8", 255), ("int16", -32768), ("float32", np.nan)])
def test_valid_result_equal_to_per_band_nodata_gets_another_value(dtype, new_nodata, capsys):
    x, invalid = make_terrain(2, dtype)
    x[invalid] = 0
    write_geotiff(x, nodata=0)
    run_morph("top-hat in.tif out.tif --disk 1")
    expected = np.where(invalid, new_nodata, filter_with_scipy("top-hat", x, invalid))
    np.testing.assert_equal(read_raster("out.tif"), (expected, invalid, new_nodata))
    assert f"marks no-data by {new_nodata}" in capsys.readouterr().err


def test_mask_and_nodata_value_are_both_kept():
    x, (masked, missing) = make_terrain()[0], make_terrain(2)[1]
    x[0, missing] = -9999
    write_geotiff(x, masked, nodata=-9999)
    run_morph("erode in.tif out.tif --disk 1")
    expected = filter_with_scipy("erode", x, masked | missing)
    np.testing.assert_equal(read_raster("out.tif"), (expected, masked[None], -9999))


@pytest.mark.parametrize("tag", ["-3.40282e+38", "-3.40282306074e+38", "-3.4028234663852886e+38"])
def test_rounded_nodata_value_matches_as_in_gdal(tag):
    x, invalid = make_terrain()
    x[invalid] = np.finfo(np.float32).min
    tifffile.imwrite("in.tif", x[0], extratags=[(42113, "s", 0, tag)])
    run_morph("erode in.tif out.tif --disk 1")
    np.testing.assert_equal(read_raster("out.tif")[:2], (filter_with_scipy("erode", x, invalid), invalid))


def test_64_bit_nodata_value_is_exact():
    nodata = 2**64 - 1
    tifffile.imwrite("in.tif", np.uint64([[nodata, 5, nodata - 1]]), extratags=[(42113, "s", 0, str(nodata))])
    run_morph("dilate in.tif out.tif --disk 1")
    with tifffile.TiffFile("out.tif") as file:
        assert file.asarray().tolist() == [[nodata, nodata - 1, nodata - 1]]
        assert file.pages[0].tags[42113].value == str(nodata)


@pytest.mark.parametrize(
    "options",
    [
        {"sparse_ok": True, "tiled": True, "blockxsize": 16, "blockysize": 16},
        {"compress": "lerc"},
        {"compress": "zstd", "predictor": 3, "bigtiff": "yes"},
        {"endianness": "big", "interleave": "band"},
    ],
)
def test_gdal_storage_options(options):
    x = make_noise(2, 20, 40, dtype=np.float32)
    x[..., :18] = np.nan
    write_geotiff(x, nodata=np.nan, **options)
    run_morph("erode in.tif out.tif --disk 1")
    assert_identical(read_raster("out.tif")[0], filter_with_scipy("erode", x, np.isnan(x)))
    with rasterio.open("in.tif") as before, rasterio.open("out.tif") as after:
        assert (after.crs, after.transform) == tuple(GEOREFERENCE.values())
        assert after.interleaving == before.interleaving


def test_nodata_option_overrides_the_file_metadata():
    x, invalid = make_terrain()
    x[invalid] = -9999
    write_geotiff(x, nodata=105)
    run_morph("erode in.tif out.tif --disk 1 --nodata -9999")
    np.testing.assert_equal(read_raster("out.tif"), (filter_with_scipy("erode", x, invalid), invalid, -9999))


@pytest.mark.parametrize("operation", ["close", "top-hat"])
@pytest.mark.parametrize("kind", ["imagej", "ome", "shaped"])
def test_nodata_option_on_a_stack(operation, kind):
    x, invalid = make_terrain(5, np.uint16)
    x[invalid] = 0
    tifffile.imwrite("in.tif", x, metadata={"axes": "ZYX"}, **{kind: True})
    run_morph(f"{operation} in.tif out.tif --ball 1 --nodata 0")
    with tifffile.TiffFile("out.tif") as file:
        assert_identical(file.asarray(), filter_with_scipy(operation, x, invalid, vc.ball(1)))
        assert (42113 in file.pages[0].tags) == (operation == "close")  # a top-hat has valid zeros


@pytest.mark.parametrize("operation", ["erode", "top-hat"])
@pytest.mark.parametrize(("band_count", "dtype", "has_mask"), list(itertools.product([1, 3], "BH", [False, True])))
def test_nodata_becomes_transparency_in_png(operation, band_count, dtype, has_mask):
    x, invalid = make_terrain(band_count, dtype)
    invalid[:] = invalid[0]
    x[invalid] = 0
    write_geotiff(
        x,
        invalid[0] if has_mask else None,
        nodata=None if has_mask else 0,
        photometric="rgb" if band_count == 3 else "minisblack",
    )
    run_morph(f"{operation} in.tif out.png --disk 1")
    pixels, transparent, _ = read_raster("out.png")
    np.testing.assert_equal(
        (pixels[:band_count], transparent[:band_count]), (filter_with_scipy(operation, x, invalid), invalid)
    )
    assert_rejected(f"{operation} in.tif out.jpg --disk 1", "JPEG cannot hold (no-data|uint16)")


@pytest.mark.parametrize(("band_count", "transparency"), [(1, 0), (3, (0, 0, 0))])
@pytest.mark.parametrize("target", ["out.png", "out.tif"])
def test_transparent_color_is_nodata(band_count, transparency, target):
    x, invalid = make_terrain(band_count, np.uint8)
    invalid[:] = invalid[0]
    x[invalid] = 0
    Image.fromarray(np.moveaxis(x, 0, -1).squeeze()).save("in.png", transparency=transparency)
    run_morph(f"erode in.png {target} --disk 1")
    pixels, transparent, _ = read_raster(target)
    np.testing.assert_equal(
        (pixels[:band_count], transparent[:band_count]), (filter_with_scipy("erode", x, invalid), invalid)
    )


def test_binary_alpha_is_a_mask_and_infrared_is_not():
    x, invalid = make_terrain(4, np.uint8)
    x[3, invalid[0]] = 0
    write_geotiff(x)
    run_morph("erode in.tif infrared.tif --disk 1")
    assert_identical(read_raster("infrared.tif")[0][:3], filter_with_scipy("erode", x[:3], False))
    x[3, ~invalid[0]] = 255
    write_geotiff(x)
    run_morph("erode in.tif masked.tif --disk 1")
    assert_identical(read_raster("masked.tif")[0], filter_with_scipy("erode", x, invalid[0]))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_calibration_and_band_metadata(operation):
    write_geotiff(make_terrain(2, np.int16)[0])
    with rasterio.open("in.tif", "r+") as file:
        file.scales, file.offsets, file.units, file.descriptions = (0.1, 2), (273.15, -5), ("K", "°C"), ("007", "a<&b")
        file.colorinterp = ColorInterp.red, ColorInterp.blue
        file.update_tags(AREA_OR_POINT="Point", sensor="1e3")
        file.update_tags(2, wavelength="0.480", STATISTICS_MAXIMUM="110")
    run_morph(f"{operation} in.tif out.tif --disk 1")
    with rasterio.open("in.tif") as before, rasterio.open("out.tif") as after:
        for name in ("scales", "units", "descriptions", "colorinterp", "crs", "transform"):
            assert getattr(after, name) == getattr(before, name)
        assert after.offsets == ((0, 0) if operation in ("gradient", "top-hat", "black-hat") else (273.15, -5))
        assert before.tags().items() <= after.tags().items() and after.tags(2) == {"wavelength": "0.480"}


def test_sidecar_metadata_is_stored_in_the_output():
    x, invalid = make_terrain()
    x[invalid] = -9999
    write_geotiff(x, nodata=-9999, profile="baseline")
    assert Path("in.tif.aux.xml").exists()
    run_morph("erode in.tif out.tif --disk 1")
    np.testing.assert_equal(read_raster("out.tif"), (filter_with_scipy("erode", x, invalid), invalid, -9999))
    with rasterio.open("out.tif") as file:
        assert (file.crs, file.transform) == tuple(GEOREFERENCE.values()) and len(file.files) == 1


def test_ground_control_points_are_kept():
    write_geotiff(
        make_terrain()[0], transform=None, gcps=[GroundControlPoint(i, i * i, 5e5 + i, 5e6) for i in range(3)]
    )
    run_morph("erode in.tif out.tif --disk 1")
    with rasterio.open("out.tif") as file:
        assert [(point.col, point.x) for point in file.gcps[0]] == [(i * i, 5e5 + i) for i in range(3)]


@pytest.mark.parametrize(
    ("band_count", "dtype", "options"),
    [(1, "uint8", {}), (1, "uint8", {"nbits": 2}), (1, "uint16", {}), (2, "uint8", {"alpha": "yes"})],
)
def test_class_map_keeps_its_palette(band_count, dtype, options):
    x, colors = make_noise(band_count, 12, 14, dtype=dtype) % 4, {i: (200 - i, 7 * i, 50, 255) for i in range(4)}
    with rasterio.open("in.tif", "w", "GTiff", 14, 12, band_count, dtype=dtype, **GEOREFERENCE, **options) as file:
        file.write_colormap(1, colors)
        file.write(x)
    run_morph("dilate in.tif out.tif --disk 1")
    with rasterio.open("out.tif") as file:
        assert_identical(file.read(1), dilate_colors(x[0]))
        assert colors.items() <= file.colormap(1).items()
    run_morph("dilate in.tif out.png --disk 1")
    assert_identical(load_image("out.png").convert("RGB"), np.uint8(list(colors.values()))[dilate_colors(x[0]), :3])


def test_truncated_geotiff_is_rejected():
    write_geotiff(make_noise(1, 64, 64), make_noise(64, 64, dtype=bool), compress="deflate")
    content = Path("in.tif").read_bytes()
    for size in range(100, len(content) - 20, 150):
        Path("in.tif").write_bytes(content[:size])
        assert_rejected("open in.tif out.tif --disk 1", "cannot read in.tif")


def test_full_disk_preserves_the_existing_geotiff():
    write_geotiff(make_terrain()[0])
    run_morph("open in.tif out.tif --disk 1")
    with limit_file_size(Path("out.tif").stat().st_size - 1):
        assert_rejected("open in.tif out.tif --disk 1 --overwrite", "too large: 'out.tif'")
