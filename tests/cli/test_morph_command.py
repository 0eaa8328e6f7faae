from pathlib import Path
from xml.etree import ElementTree

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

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
from tests.support.processes import limit_file_size, start_python, wait_for_output

ORIENTATION_TAG = 274


@pytest.mark.parametrize(
    ("name", "function_2d", "function_3d"),
    [
        ("dilate", vc.dilation2d, vc.dilation3d),
        ("erode", vc.erosion2d, vc.erosion3d),
        ("open", vc.opening, vc.opening),
        ("close", vc.closing, vc.closing),
        ("gradient", vc.morphological_gradient, vc.morphological_gradient),
        ("top-hat", vc.top_hat, vc.top_hat),
        ("black-hat", vc.black_hat, vc.black_hat),
    ],
)
def test_stack_is_filtered_by_slice_or_as_a_volume(name, function_2d, function_3d):
    x = make_noise(3, 9, 4, dtype=np.uint16)
    tifffile.imwrite("in.tif", x, photometric="minisblack")
    run_morph(f"{name} in.tif slices.tif --box 2 3")
    run_morph(f"{name} in.tif volume.tif --ball 1")
    assert_identical(tifffile.imread("slices.tif"), function_2d(x, vc.box(2, 3), data_format="channels_first"))
    assert_identical(tifffile.imread("volume.tif"), function_3d(x, vc.ball(1)))


@pytest.mark.parametrize("target", ["out.png", "out.TIFF"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("samples", [(), (3,), (4,)])
def test_png_keeps_its_depth_and_alpha(samples, dtype, target):
    x = make_noise(9, 11, *samples, dtype=dtype)
    cv2.imwrite("in.png", x)
    run_morph(f"dilate in.png {target} --disk 1")
    run_morph(f"dilate {target} again.png --disk 0")
    assert_identical(cv2.imread("again.png", cv2.IMREAD_UNCHANGED), dilate_colors(x, 3 if samples else None))


@pytest.mark.parametrize(("mode", "color_count"), [("1", None), ("LA", 1)])
def test_bilevel_and_gray_alpha_png(mode, color_count):
    Image.fromarray(make_noise(19, 21, 4)).convert(mode).save("in.png")
    run_morph("dilate in.png out.png --disk 1")
    assert load_image("out.png").mode == mode
    assert_identical(load_image("out.png"), dilate_colors(np.asarray(load_image("in.png")), color_count))


def save_class_map(name, **options):
    indices, palette = make_noise(19, 21) % 5, make_noise(5, 3)
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    image.save(name, **options)
    return indices, palette


@pytest.mark.parametrize("source", ["in.png", "in.tif"])
@pytest.mark.parametrize("target", ["out.PNG", "out.Tif"])
def test_palette_indices_are_filtered_and_the_palette_is_kept(source, target):
    indices, palette = save_class_map(source)
    run_morph(f"dilate {source} {target} --disk 1")
    assert_identical(load_image(target), dilate_colors(indices))
    assert load_image(target).getpalette()[:15] == palette.ravel().tolist()


@pytest.mark.parametrize("transparency", [0, 3, b"\x00\x80"])
def test_palette_transparency_is_kept(transparency):
    indices, _ = save_class_map("in.png", transparency=transparency)
    run_morph("dilate in.png out.png --disk 1")
    assert_identical(load_image("out.png"), dilate_colors(indices))
    colors = np.asarray(load_image("in.png").convert("RGBA"))
    palette = np.uint8([colors[indices == index][0] for index in range(5)])
    assert palette[:, 3].min() == 0
    assert_identical(load_image("out.png").convert("RGBA"), palette[dilate_colors(indices)])
    run_morph("dilate in.png out.tif --disk 1")
    if isinstance(transparency, int):
        with tifffile.TiffFile("out.tif") as file:
            assert file.pages[0].tags["GDAL_NODATA"].value == str(transparency)
    else:
        assert_identical(load_image("out.tif"), np.asarray(load_image("out.png").convert("RGBA")))
    assert_rejected("dilate in.png out.jpg --disk 1", "JPEG cannot hold alpha")


def test_jpeg_output_applies_the_palette_to_filtered_indices(capsys):
    indices, palette = save_class_map("in.png")
    run_morph("dilate in.png out.jpg --disk 1")
    assert abs(np.asarray(load_image("out.jpg"), int) - palette[dilate_colors(indices)]).mean() < 4
    assert "cannot store this palette" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_pillow_pixel_limit_does_not_apply(suffix, monkeypatch):
    Image.fromarray(make_noise(16, 16)).save(f"in.{suffix}")
    with monkeypatch.context() as patch:
        patch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
        run_morph(f"dilate in.{suffix} out.png --disk 1")
    assert_identical(load_image("out.png"), dilate_colors(np.asarray(load_image(f"in.{suffix}"))))


def test_jpeg_too_short_for_its_size_is_rejected():
    Image.fromarray(make_noise(16, 16)).save("in.jpg")
    content = Path("in.jpg").read_bytes()
    Path("in.jpg").write_bytes(content.replace(b"\x08\x00\x10\x00\x10", b"\x08\xf0\x00\xf0\x00"))
    assert_rejected("open in.jpg out.png --disk 1", "too short for 61440 × 61440 pixels")


def test_16_bit_color_png_keeps_its_metadata():
    x = make_noise(9, 11, 3, dtype=np.uint16)
    options = {"resolution": (300, 150), "iccprofile": b"profile", "extratags": [(ORIENTATION_TAG, "H", 1, 3)]}
    tifffile.imwrite("in.tif", x, photometric="rgb", **options)
    run_morph("dilate in.tif first.png --disk 1")
    run_morph("dilate first.png out.png --disk 0")
    image = load_image("out.png")
    assert image.getexif()[ORIENTATION_TAG] == 3 and image.info["icc_profile"] == b"profile"
    assert image.info["dpi"] == pytest.approx((300, 150), abs=0.02)
    assert_identical(imagecodecs.png_decode(Path("out.png").read_bytes()), dilate_colors(x))


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_jpeg_input_and_output(mode):
    Image.fromarray(make_noise(16, 16, 3)).convert(mode).save("in.jpg")
    expected = dilate_colors(np.asarray(load_image("in.jpg")))
    run_morph("dilate in.jpg out.tif --disk 1")
    run_morph("dilate in.jpg out.jpeg --disk 1")
    assert_identical(load_image("out.tif"), expected)
    assert load_image("out.jpeg").mode == mode and abs(np.asarray(load_image("out.jpeg"), int) - expected).mean() < 4


@pytest.mark.parametrize(
    ("mode", "compression"), [("1", "group4"), ("P", "tiff_lzw"), ("RGB", "jpeg"), ("YCbCr", "jpeg"), ("F", "packbits")]
)
def test_tiff_written_by_pillow(mode, compression):
    Image.fromarray(make_noise(16, 24, 3)).convert(mode).save("in.tif", compression=compression)
    run_morph("dilate in.tif out.tif --disk 1")
    expected = dilate_colors(np.asarray(load_image("in.tif").convert(mode if mode in "1FP" else "RGB")))
    np.testing.assert_allclose(np.asarray(load_image("out.tif")), expected, atol=2 * (compression == "jpeg"))


@pytest.mark.parametrize("dtype", [bool, np.int8, ">u2", np.int32, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(7, 9), (1, 9), (7, 1), (1, 7, 9), (7, 9, 1)])
def test_tiff_keeps_its_dtype_and_shape(shape, dtype):
    x = make_noise(*shape, dtype=dtype)
    tifffile.imwrite("in.tif", x)
    run_morph("dilate in.tif out.tif --disk 1")
    assert_identical(tifffile.imread("out.tif"), dilate_colors(x.squeeze() if x.ndim == 3 else x).reshape(shape))


@pytest.mark.parametrize("bits", [4, 12])
def test_tiff_keeps_a_packed_depth(bits):
    x = make_noise(7, 9, dtype=np.min_scalar_type(2**bits - 1)) % 2**bits
    tifffile.imwrite("in.tif", x, bitspersample=bits)
    run_morph("dilate in.tif out.tif --disk 1")
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages[0].bitspersample == bits
        assert_identical(file.asarray(), dilate_colors(x))
    assert_rejected("dilate in.tif out.png --disk 1", f"cannot hold {bits}-bit")


@pytest.mark.parametrize("unit", [b"\xb5m", b"\\u00B5m"])
def test_imagej_stack_without_labels(unit):
    x = make_noise(5, 7, 9)
    tifffile.imwrite("in.tif", x, description=b"ImageJ=1.54f\nimages=5\nunit=%b\n" % unit, metadata=None)
    run_morph("open in.tif out.tif --ball 1")
    assert_identical(tifffile.imread("out.tif"), vc.opening(x, vc.ball(1)))
    assert b"unit=\\u00B5m" in Path("out.tif").read_bytes()


def test_calibration_lost_in_png_is_reported(capsys):
    tifffile.imwrite("in.tif", make_noise(7, 9, 3), ome=True, metadata={"PhysicalSizeX": 2, "PhysicalSizeXUnit": "µm"})
    run_morph("open in.tif out.tif --disk 1")
    assert not capsys.readouterr().err
    run_morph("open out.tif out.png --disk 1")
    assert "lacks the calibration" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"metadata": None}, {"ome": True}])
@pytest.mark.parametrize("shape", [(6, 7, 9), (2, 6, 7, 9)])
def test_planar_tiff_keeps_its_axes(shape, options):
    x = make_noise(*shape, dtype=np.uint16)
    tifffile.imwrite("in.tif", x, photometric="minisblack", planarconfig="separate", **options)
    run_morph("dilate in.tif out.tif --disk 1")
    assert_identical(tifffile.imread("out.tif"), vc.dilation2d(x, vc.disk(1), data_format="channels_first"))


def test_volumetric_planar_tiff_keeps_its_axes():
    x = make_noise(3, 5, 7, 9)
    tifffile.imwrite("in.tif", x, photometric="rgb", planarconfig="separate", volumetric=True, metadata=None)
    run_morph("dilate in.tif out.tif --ball 1")
    assert_identical(tifffile.imread("out.tif"), vc.dilation3d(x, vc.ball(1), data_format="channels_first"))


@pytest.mark.parametrize("photometric", ["minisblack", "rgb"])
def test_bands_without_extra_samples_are_all_filtered(photometric, capsys):
    x = make_noise(7, 9, 4)
    tifffile.imwrite("in.tif", x, photometric=photometric, planarconfig="contig", metadata=None)
    with tifffile.TiffFile("in.tif") as file:
        offset = file.pages[0].tags["ExtraSamples"].offset
    with open("in.tif", "r+b") as file:
        file.seek(offset)
        file.write(np.uint16(65000).tobytes())  # a private tag's code
    run_morph("dilate in.tif out.tif --disk 1")
    assert_identical(tifffile.imread("out.tif"), dilate_colors(x))
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", ["in.tif", "in.png"])
def test_alpha_is_reported_and_can_be_filtered(name, capsys):
    x = make_noise(7, 9, 4)
    Image.fromarray(x).save(name)
    run_morph(f"dilate {name} copied.tif --disk 1")
    assert f"band 4 of {name} is alpha and was copied; pass --filter-alpha" in capsys.readouterr().err
    run_morph(f"dilate {name} filtered.tif --disk 1 --filter-alpha")
    assert not capsys.readouterr().err
    assert_identical(load_image("copied.tif"), dilate_colors(x, 3))
    assert_identical(load_image("filtered.tif"), dilate_colors(x))


@pytest.mark.parametrize("names", [["007", "1.50", "1e3"], ["true", "1,2", 'µ<&">'], ["007"]])
def test_ome_channel_names_are_unchanged(names):
    metadata = {"axes": "CYX", "Name": "0042", "Channel": {"Name": names}}
    tifffile.imwrite("in.tif", make_noise(len(names), 7, 9), ome=True, photometric="minisblack", metadata=metadata)
    run_morph("open in.tif out.tif --disk 1")
    root = ElementTree.fromstring(tifffile.tiffcomment("out.tif"))
    assert [channel.get("Name") for channel in root.iterfind(".//{*}Channel")] == names
    assert root.find("{*}Image").get("Name") == "0042"


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("function", [0, 1], ids=["linear", "quadratic"])
def test_imagej_calibration(operation, function, capsys):
    calibration = {"cf": function, "c0": -1024.0, "c1": 0.5, "vunit": "HU", "min": 900.0}
    tifffile.imwrite("in.tif", make_noise(7, 9, dtype=np.uint16), imagej=True, metadata=calibration)
    run_morph(f"{operation} in.tif out.tif --disk 1")
    with tifffile.TiffFile("out.tif") as file:
        actual = {key: value for key, value in file.imagej_metadata.items() if key in calibration}
    if operation in ("gradient", "top-hat", "black-hat"):
        calibration = {} if function else {"cf": 0, "c0": 0.0, "c1": 0.5, "vunit": "HU"}
    assert actual == calibration
    assert ("is not linear" in capsys.readouterr().err) == (not calibration)


def test_imagej_keeps_16_bit_lookup_table_and_labels():
    table = make_noise(3, 256, dtype=np.uint16)
    x, metadata = make_noise(7, 9, dtype=np.uint16), {"Labels": ["007"]}
    tifffile.imwrite("in.tif", x, imagej=True, colormap=table, metadata=metadata)
    run_morph("dilate in.tif out.tif --disk 1")
    with tifffile.TiffFile("out.tif") as file:
        assert_identical(file.pages[0].colormap, table)
        assert file.imagej_metadata["Labels"] in ("007", ["007"])


def test_description_copied_from_a_larger_image_is_ignored():
    x = make_noise(7, 9)
    Image.fromarray(x).save("in.tif", description='{"shape": [5, 70, 90]}')
    run_morph("dilate in.tif out.tif --disk 1")
    assert_identical(tifffile.imread("out.tif"), dilate_colors(x))


def test_existing_output_needs_overwrite():
    x = make_noise(7, 9)
    Image.fromarray(x).save("in.png")
    for name in ("out.tif", "out.tif.aux.xml", "out.tif.ovr"):
        Path(name).write_text("earlier")
    assert_rejected("dilate in.png out.tif --disk 1", "already exists; pass --overwrite")
    assert_rejected("dilate in.png in.png --disk 1 --overwrite", "is an input")
    run_morph("dilate in.png out.tif --disk 1 --overwrite")
    assert_identical(load_image("out.tif"), dilate_colors(x))
    assert sorted(path.name for path in Path().iterdir()) == ["in.png", "out.tif"]


def test_miniswhite_filters_stored_values():
    x = make_noise(9, 11, dtype=bool)
    tifffile.imwrite("in.tif", x, photometric="miniswhite")
    for target in ("out.tif", "out.png"):
        run_morph(f"dilate in.tif {target} --disk 1")
        assert_identical(load_image(target), ~dilate_colors(x))


@pytest.mark.parametrize("metadata", [{}, None])
def test_stack_written_page_by_page(metadata):
    x = make_noise(5, 7, 9)
    for page in x:
        tifffile.imwrite("in.tif", page, append=True, metadata=metadata)
    run_morph("open in.tif out.tif --ball 1")
    assert_identical(tifffile.imread("out.tif"), vc.opening(x, vc.ball(1)))


@pytest.mark.parametrize(
    ("kind", "metadata", "expected_texts"),
    [
        ("imagej", {"spacing": 0.7, "unit": "um", "Info": "a note"}, ["'spacing': 0.7", "'um'", "a note"]),
        ("ome", {"PhysicalSizeZ": 0.7, "Channel": {"Name": ["DAPI", "GFP"]}}, ['SizeZ="0.7"', '"DAPI"', '"GFP"']),
        ("shaped", {"note": "kept"}, ["'note': 'kept'"]),
    ],
)
def test_hyperstack_keeps_its_axes_and_calibration(kind, metadata, expected_texts):
    x = make_noise(2, 5, 2, 7, 9, dtype=np.uint16)
    tifffile.imwrite("in.tif", x, resolution=(4, 5), metadata={"axes": "TZCYX", **metadata}, **{kind: True})
    run_morph("erode in.tif out.tif --ball 1")
    with tifffile.TiffFile("out.tif") as file:
        assert file.series[0].axes == "TZCYX" and file.pages[0].resolution == (4, 5)
        assert all(text in str(getattr(file, f"{kind}_metadata")) for text in expected_texts)
        assert_identical(file.asarray().swapaxes(1, 2), vc.erosion3d(x.swapaxes(1, 2), vc.ball(1), data_format="NCDHW"))


def test_imagej_keeps_its_lookup_table_and_its_georeference():
    x, table = make_noise(7, 9), make_noise(3, 256, dtype=np.uint16)
    georeference = [(33550, "d", 3, (30, 30, 0)), (34737, "s", 0, "WGS 84|")]
    tifffile.imwrite("in.tif", x, imagej=True, colormap=table, extratags=georeference)
    run_morph("dilate in.tif out.tif --disk 1")
    with tifffile.TiffFile("out.tif") as file:
        assert_identical(file.asarray(), dilate_colors(x))
        assert_identical(file.pages[0].colormap, table)
        assert [file.pages[0].tags[code].value for code in (33550, 34737)] == [(30, 30, 0), "WGS 84|"]


@pytest.mark.parametrize(
    ("source", "target", "dtype"),
    [(source, target, np.uint8) for source in ("jpg", "png", "tif") for target in ("jpg", "png", "tif")]
    + [("png", "png", np.uint16)],
)
def test_orientation_resolution_and_color_profile_are_kept(source, target, dtype):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = 6
    x = make_noise(16, 24, dtype=dtype)
    Image.fromarray(x).save(f"in.{source}", exif=exif, dpi=(300, 150), icc_profile=b"profile")
    run_morph(f"dilate in.{source} out.{target} --box 1 5")
    with open(f"in.{source}", "rb") as before, open(f"out.{target}", "rb") as after:
        before, after = Image.open(before), Image.open(after)
        assert after.getexif()[ORIENTATION_TAG] == 6 and after.info["icc_profile"] == b"profile"
        assert np.round(np.float64(after.info["dpi"])).tolist() == [300, 150]
        displayed, result = (np.asarray(ImageOps.exif_transpose(image)) for image in (before, after))
    assert abs(result.astype(int) - vc.dilation2d(displayed, vc.box(1, 5))).mean() <= 3 * (target == "jpg")


@pytest.mark.parametrize(
    ("x", "options", "target", "message"),
    [
        (make_noise(5, 7, 9), {}, "png", "PNG cannot hold a stack"),
        (make_noise(7, 9, dtype=np.float32), {}, "png", "PNG cannot hold float32"),
        (make_noise(7, 9, dtype=np.uint16), {}, "jpg", "JPEG cannot hold uint16"),
        (make_noise(7, 9, 4), {}, "jpg", "JPEG cannot hold alpha"),
        (make_noise(7, 9, 4), {"photometric": "separated"}, "png", "PNG cannot hold CMYK"),
        (make_noise(7, 9, 4), {"extrasamples": ["assocalpha"]}, "png", "PNG cannot hold premultiplied"),
        (
            make_noise(7, 9),
            {"resolution": (1e5, 1e5), "resolutionunit": "inch"},
            "jpg",
            "JPEG cannot hold a resolution",
        ),
        (make_noise(7, 9, 5), {"metadata": {"axes": "YXZ"}, "photometric": "minisblack"}, "tif", "its axes are YXZ"),
        (make_noise(7, 9), {}, "gif", "must end in one of"),
        (make_noise(7, 9, dtype=np.complex64), {}, "tif", "holds complex64"),
        (make_noise(7, 9, 3), {"photometric": "cielab"}, "tif", "CIELAB"),
    ],
)
def test_unsupported_pixels_are_rejected(x, options, target, message):
    tifffile.imwrite("in.tif", x, **options)
    assert_rejected(f"open in.tif out.{target} --disk 1", message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.png out.png", "exactly one of"),
        ("in.png out.png --disk 1 --ball 1", "exactly one of"),
        ("in.png out.png --disk 2000", "reaches 2000 pixels, but in.png is only 7 × 9"),
        ("in.png out.png --box 3 99999999999", "reaches"),
        ("in.png out.png --box 0 3", "box: sizes holds 0"),
        ("in.png out.png --ball 1", "--ball needs a stack"),
        ("in.png ./in.png --disk 1", "is an input"),
        ("in.png link.png --disk 1", "is an input"),
        ("link.jpg out.png --disk 1", "not a JPEG file but a PNG file"),
        ("in.png out.png --disk 1 --nodata -9999", "-9999 is not a uint8 value"),
        ("in.png out.png --disk 1 --nodata 0.5", "0.5 is not a uint8 value"),
        ("in.png out.png --disk 1 --nodata nan", "nan is not a uint8 value"),
        ("in.png out.png --disk 1 --nodata none", "none is not a uint8 value"),
        ("missing.png out.png --disk 1", "No such file"),
        ("animated.png out.png --disk 1", "animated"),
        ("mixed.tif out.tif --disk 1", "2 separate images"),
    ],
)
def test_invalid_arguments_change_no_file(arguments, message):
    first, second = Image.fromarray(make_noise(7, 9)), Image.fromarray(make_noise(7, 8))
    first.save("in.png")
    for name in ("animated.png", "mixed.tif"):
        first.save(name, save_all=True, append_images=[second])
    for name in ("link.png", "link.jpg"):
        Path(name).hardlink_to("in.png")
    assert_rejected(f"open {arguments}", message)


@pytest.mark.parametrize(
    ("suffix", "options"),
    [("png", None), ("jpg", None), ("tif", None)]
    + [("tif", options) for options in ({}, {"imagej": True}, {"ome": True}, {"metadata": None, "compression": "lzw"})],
)
def test_truncated_file_is_rejected(suffix, options):
    x, path = make_noise(5, 64, 64), Path(f"in.{suffix}")
    if options is None:
        pages = [Image.fromarray(page) for page in x]
        pages[0].save(path, append_images=pages[1:] if suffix == "tif" else [])
    else:
        tifffile.imwrite(path, x, **options)
    data = path.read_bytes()
    for size in (0, 6, 30, *range(200, len(data) * 95 // 100, len(data) // 17)):
        path.write_bytes(data[:size])
        assert_rejected(f"open {path} out.tif --disk 1", f"cannot read {path}|is not a")


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("target", ["out.tif", "out.png", "out.jpg"])
def test_full_disk_preserves_the_existing_file(target, compression):
    tifffile.imwrite("in.tif", make_noise(70, 90), compression=compression)
    run_morph(f"open in.tif {target} --disk 1")
    size = Path(target).stat().st_size
    for size_limit in (0, size // 2, size - 1):
        with limit_file_size(size_limit):
            assert_rejected(f"open in.tif {target} --disk 1 --overwrite", f"too large: '{target}'")


def test_help_loads_no_codec():
    code = "import sys, vicinal.cli.app; print({'rasterio', 'tifffile', 'PIL', 'dask', 'numba'} & set(sys.modules))"
    assert wait_for_output(start_python(code)) == "set()"


def test_plain_tiff_does_not_import_rasterio():
    tifffile.imwrite("in.tif", make_noise(7, 9))
    arguments = ["morph", "open", str(Path("in.tif").absolute()), str(Path("out.tif").absolute()), "--disk", "1"]
    code = f"import sys; from vicinal.cli.app import app; app({arguments}, standalone_mode=False); "
    assert wait_for_output(start_python(code + "print('rasterio' in sys.modules)")) == "False"
