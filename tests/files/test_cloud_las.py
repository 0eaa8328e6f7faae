"""LAS flags, extra dimensions, coordinate systems and exact copies."""

import io
import struct
from pathlib import Path

import laspy
import lazrs
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import ExtraBytesStruct
from laspy.vlrs.vlrlist import VLRList
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.cloud_samples import CLASSES, NEW_LABELS, POINT_COUNT, make_las, read_content, write_copy
from vicinal.files.clouds import read_cloud

US_FOOT = 1200 / 3937


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("point_format", "version"), [(1, "1.2"), (6, "1.4")])
def test_withheld_and_noise_points_keep_their_class(point_format, version):
    classes = np.array([7, 18, 2, 0, *[5] * (POINT_COUNT - 4)])
    cloud = read_content(
        make_las(point_format, version, classification=classes, withheld=np.isin(range(POINT_COUNT), [2, 3]))
    )
    assert cloud.excluded.tolist() == [True] * 4 + [False] * (POINT_COUNT - 4)
    labels = [-1] * 5 + [6] * (POINT_COUNT - 5)
    copy = laspy.read(write_copy(cloud, labels))
    assert list(copy.classification) == [7, 18, 2, 0, 0, *labels[5:]] and sum(copy.withheld) == 2
    assert list(laspy.read(write_copy(cloud, labels, "predicted")).predicted) == labels
    assert list(laspy.read(write_copy(cloud, [6] * POINT_COUNT)).classification) == [6] * POINT_COUNT
    cloud.check_labelled_output("out.las", [6], "user_data")  # needs no unlabelled code


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("Classification,Withheld", [True, True, False]),
        ("Classification,ReturnNumber", [True, False, False]),
        ("classification,other", [False, False, False]),
        ("label,ReturnNumber", [False, False, False]),
    ],
)
def test_only_exports_of_las_have_noise_classes(header, expected):
    cloud = read_content(f"x,y,z,{header}\n1,2,3,7.000,FALSE\n1,2,3,2,TRUE\n1,2,3,2,0\n")
    assert cloud.excluded.tolist() == expected
    assert ("7.000" in write_copy(cloud, [-1, -1, 5]).read_text()) == expected[0]


@pytest.mark.parametrize(
    ("dtype", "no_data", "options"),
    [
        ("u1", 255, {}),
        ("u1", 0, {}),
        ("i2", 9999, {}),
        ("u8", 2**64 - 1, {}),
        ("f4", 3e38, {}),
        ("f8", np.nan, {}),
        ("u2", 99, {"scales": [1], "offsets": [0]}),
    ],
)
def test_no_data_is_unlabelled(dtype, no_data, options):
    las = make_las()
    las.add_extra_dim(laspy.ExtraBytesParams("truth", dtype, no_data=[no_data], **options))
    las.points.array["truth"] = np.array([no_data, *range(1, POINT_COUNT)], dtype)
    cloud = read_content(las)
    assert_array_equal(cloud.labels("truth"), NEW_LABELS)
    target = write_copy(cloud, NEW_LABELS[::-1], "truth")
    assert_array_equal(read_cloud(target).labels("truth"), NEW_LABELS[::-1])
    if dtype[0] != "f":
        assert laspy.read(target).points.array["truth"][-1] == no_data
        with pytest.raises(ValueError, match="means no data"):
            cloud.check_labelled_output(target, [no_data], "truth")


def get_descriptors(path):
    [record] = laspy.read(path).vlrs.get("ExtraBytesVlr")
    return {descriptor.format_name(): descriptor for descriptor in record.extra_bytes_structs}


def test_label_dimension_declares_its_range_and_no_data():
    target = write_copy(read_content(make_las()), [5, -1, 2, *[9] * (POINT_COUNT - 3)], "predicted").rename("first.las")
    descriptor = get_descriptors(target)["predicted"]
    assert (descriptor.min, descriptor.max, descriptor.no_data) == (2, 9, -1)
    descriptor = get_descriptors(write_copy(read_cloud(target), [4, 64, *[1] * (POINT_COUNT - 2)], "predicted"))[
        "predicted"
    ]
    assert (descriptor.min, descriptor.max) == (1, 64)
    descriptor = get_descriptors(write_copy(read_cloud(target), [-1] * POINT_COUNT, "predicted"))["predicted"]
    assert descriptor.min is None and descriptor.max is None


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize("field", [None, "predicted"])
def test_copy_keeps_records_and_legacy_counts(suffix, field):
    las = make_las(1, "1.4", return_number=1)
    lookup = struct.pack("<B15s", 3, b"veg <0.5 m")
    las.vlrs.append(laspy.VLR("LASF_Spec", 0, "d" * 31, lookup))
    las.write("a.las")
    content = bytearray(Path("a.las").read_bytes().replace(b"d" * 31 + b"\0", b"d" * 32))
    content[90:94] = bytes(4)  # no creation date
    struct.pack_into("<II", content, 107, POINT_COUNT, POINT_COUNT)
    copy = write_copy(read_content(content, "a.las"), NEW_LABELS, field, suffix).read_bytes()
    assert b"d" * 32 + lookup in copy
    assert copy[:94] == content[:94] and copy[107:235] == content[107:235]


def save_with_descriptors(*records):
    """Points have a uint16, a uint8 and 9 further bytes."""
    las = make_las()
    las.add_extra_dims(
        [laspy.ExtraBytesParams(*entry) for entry in [("a", "u2"), ("b", "u1"), ("c", "f8"), ("d", "u1")]]
    )
    las.a, las.b, las.c = np.arange(POINT_COUNT) * 300, CLASSES, np.arange(POINT_COUNT) / 7
    las.vlrs.extract("ExtraBytesVlr")
    las.vlrs.extend(laspy.VLR("LASF_Spec", 4, "", b"".join(map(bytes, record))) for record in records)
    las.write("a.las")
    return las


@pytest.mark.parametrize("repeats_first", [False, True])
def test_several_extra_bytes_records_are_read_and_kept(repeats_first):
    first, second = ExtraBytesStruct(b"depth", 3, b"in mm"), ExtraBytesStruct(b"truth", 1, b"by survey")
    las = save_with_descriptors([first], [first] * repeats_first + [second])
    cloud = read_cloud("a.las")
    assert_array_equal(cloud.labels("truth"), CLASSES)
    assert write_copy(cloud, CLASSES).read_bytes() == Path("a.las").read_bytes()
    target = write_copy(cloud, NEW_LABELS, "predicted", ".laz")
    assert bytes(first) + bytes(second) in target.read_bytes()
    copy = laspy.read(target)
    assert_array_equal([copy.depth, copy.truth, copy.predicted], [las.a, CLASSES, NEW_LABELS])
    assert_array_equal(
        copy.points.array.view("u1").reshape(POINT_COUNT, -1)[:, :-4],
        las.points.array.view("u1").reshape(POINT_COUNT, -1),
    )


def test_descriptor_may_have_latin1_text_and_a_standard_name():
    save_with_descriptors([ExtraBytesStruct(b"intensity", 3, b"\xb0"), ExtraBytesStruct(b"truth", 1)])
    assert_array_equal(read_cloud(write_copy(read_cloud("a.las"), NEW_LABELS, "truth2")).labels("truth"), CLASSES)


@pytest.mark.parametrize("point_format", range(11))
def test_every_point_format_round_trips_through_laz(point_format):
    las = make_las(point_format, "1.4")
    point_bytes = las.points.array.view("u1")
    point_bytes[:] = np.random.default_rng(point_format).integers(0, 256, point_bytes.shape)
    if point_format >= 9:
        with pytest.raises(ValueError, match=r"several scanner channels; end the output in \.las"):
            read_content(las).check_labelled_output("out.laz", [1])
        las.scanner_channel = np.full(POINT_COUNT, 2)
    copy = laspy.read(write_copy(read_content(las), CLASSES, suffix=".laz"))
    las.classification = CLASSES
    assert copy.points.array.tobytes() == las.points.array.tobytes()


def test_huge_chunk_size_is_not_allocated():
    make_las().write("a.laz")
    content = Path("a.laz").read_bytes().replace(struct.pack("<I", 50_000), struct.pack("<I", 2**32 - 2), 1)
    assert_array_equal(read_content(content, "a.laz").labels(), CLASSES)


def test_variable_size_chunks_are_read():
    las, laszip = make_las(6), lazrs.LazVlr.new_for_compression(6, 0, True)
    las.evlrs = VLRList()
    las.write("a.laz")
    with laspy.open("a.laz") as reader:
        header = Path("a.laz").read_bytes()[: reader.header.offset_to_point_data]
    buffer = io.BytesIO()
    buffer.write(header.replace(lazrs.LazVlr.new_for_compression(6, 0).record_data(), laszip.record_data()))
    compressor = lazrs.LasZipCompressor(buffer, laszip)
    compressor.compress_chunks([las.points.array[:5].tobytes(), las.points.array[5:].tobytes()])
    compressor.done()
    assert_array_equal(read_content(buffer.getvalue(), "a.laz").labels(), CLASSES)


def read_with_crs(crs, positions=((100, 200, 30), (110, 220, 60)), scale=0.01):
    """`crs` is WKT, a dictionary of GeoTIFF keys, or a list of both."""
    las = laspy.create(point_format=1, file_version="1.4")
    las.header.scales, las.header.offsets = np.array([scale, scale, 0.001]), np.array(positions[0], float)
    las.x, las.y, las.z = np.transpose(positions)
    for entry in crs if isinstance(crs, list) else [crs]:
        if isinstance(entry, str):
            las.header.global_encoding.wkt = True
            las.evlrs = VLRList([laspy.VLR("LASF_Projection", 2112, "", entry.encode() + b"\0")])
        else:
            keys = [
                (key, 34736, 1, 0) if isinstance(value, float) else (key, 0, 1, value) for key, value in entry.items()
            ]
            las.vlrs.append(
                laspy.VLR("LASF_Projection", 34735, "", np.array([(1, 1, 0, len(keys)), *keys], "<u2").tobytes())
            )
            las.vlrs.append(laspy.VLR("LASF_Projection", 34736, "", struct.pack("<d", entry.get(3077, 0))))
    return read_content(las)


def make_wkt(code, version="WKT1_GDAL"):
    return pyproj.CRS(code).to_wkt(version)


@pytest.mark.parametrize(
    ("crs", "horizontal", "vertical"),
    [
        (make_wkt(2154), 1, 1),
        (make_wkt(2263), US_FOOT, US_FOOT),
        (make_wkt(2263, "WKT1_ESRI"), US_FOOT, US_FOOT),
        (make_wkt("EPSG:2992+5703"), 0.3048, 1),
        (make_wkt("EPSG:26910+6360", "WKT2_2019"), 1, US_FOOT),
        (make_wkt("EPSG:2992+5703").replace('AUTHORITY["EPSG","6269"]', "TOWGS84[1,2,3,0,0,0,0]"), 0.3048, 1),
        ('LOCAL_CS["site",LOCAL_DATUM["d",0],UNIT["foot",0.3048]]', 0.3048, 0.3048),
        ({1024: 1, 3072: 2263}, US_FOOT, US_FOOT),
        ({1024: 1, 3072: 2263, 4096: 5703}, US_FOOT, 1),
        ({1024: 1, 3072: 26910, 4096: 5703, 4099: 9003}, 1, US_FOOT),
        ({1024: 1, 3072: 26910, 3076: 9002}, 0.3048, 0.3048),
        ({1024: 1, 2048: 4269, 3072: 32767, 3076: 9003}, US_FOOT, US_FOOT),
        ({1024: 1, 3076: 32767, 3077: 0.25}, 0.25, 0.25),
        ([make_wkt(2992), {3072: 2154, 4099: 9001}], 0.3048, 1),
        (["not WKT", {3072: 2263}], US_FOOT, US_FOOT),
    ],
    ids=lambda value: str(value)[:30],
)
def test_declared_units_are_converted(crs, horizontal, vertical):
    cloud = read_with_crs(crs)
    assert cloud.length_units[:2] == pytest.approx((horizontal, vertical))
    assert_allclose(cloud.positions, [[100, 200, 30], [110, 220, 60]])
    assert_allclose(cloud.get_metric_positions(), cloud.positions * [horizontal, horizontal, vertical])


@pytest.mark.parametrize(
    "crs", [[], "", 'PROJCS["broken"', {}, {3072: 1}, {1024: 1, 2048: 4269, 3072: 32767}, {1024: 2, 2048: 4326}]
)
def test_invalid_crs_is_treated_as_undeclared(crs):
    cloud = read_with_crs(crs)
    assert cloud.length_units is None and cloud.get_metric_positions() is None


@pytest.mark.parametrize("origin", [(2.35, 48.85), (179.9999, -17), (-70, 89.99)])
@pytest.mark.parametrize(
    ("crs", "code", "z_scale"),
    [
        (make_wkt(4326), 4326, 1),
        (make_wkt("EPSG:4269+6360"), 4326, US_FOOT),
        ({1024: 2, 2048: 32767, 4099: 9002}, 4326, 0.3048),
        (make_wkt(3857), 3857, 1),
        ({1024: 3, 2048: 4978}, 4978, 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_geographic_and_geocentric_coordinates_are_projected_locally(crs, code, z_scale, origin):
    endpoints = pyproj.Geod(ellps="WGS84").fwd(*np.tile(origin, (3, 1)).T, [0, 90, 0], [0, 40, 30])
    transformer = pyproj.Transformer.from_crs(4979, code, always_xy=True)
    positions = np.transpose(transformer.transform(endpoints[0], endpoints[1], np.array([10, 10, 15]) / z_scale))
    cloud = read_with_crs(crs, positions, {4326: 2e-7, 3857: 0.02, 4978: 0.001}[code])
    metric = cloud.get_metric_positions()
    assert_allclose(np.linalg.norm(metric[1:, :2] - metric[0, :2], axis=1), [40, 30], atol=0.03)
    assert_allclose(metric[:, 2], [10, 10, 15], atol=0.003)
    assert (cloud.length_units.horizontal is None) == (code == 4326)
