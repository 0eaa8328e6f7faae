import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import laspy
import lazrs
import lzf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plyfile import PlyData

from tests.support.cloud_samples import (
    CLASSES,
    INTENSITY,
    NEW_LABELS,
    POINT_COUNT,
    SAVERS,
    XYZ,
    make_las,
    make_records,
    read_content,
    save_ply,
    save_sample,
    write_copy,
)
from tests.support.processes import limit_file_size
from vicinal.files.clouds import read_cloud


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=SAVERS)
def sample(request):
    return save_sample(request.param)


def test_every_format_gives_the_same_cloud(sample):
    cloud = read_cloud(sample)
    assert_allclose(cloud.positions, XYZ, rtol=0, atol=1e-8)
    assert list(cloud.inputs()) == ["intensity"]
    assert_array_equal(cloud.inputs()["intensity"], INTENSITY.astype(np.float32), strict=True)
    assert_array_equal(cloud.labels(), CLASSES.astype(np.int64), strict=True)


@pytest.mark.parametrize("field", [None, "predicted"])
def test_only_the_labels_change(sample, field):
    cloud, before = read_cloud(sample), sample.read_bytes()
    copy = read_cloud(write_copy(cloud, NEW_LABELS, field))
    assert_array_equal(copy.labels(field), NEW_LABELS)
    assert_array_equal(copy.labels(), CLASSES if field else NEW_LABELS)
    assert_array_equal(copy.positions, cloud.positions)
    assert_array_equal(copy.inputs()["intensity"], INTENSITY)
    assert_array_equal(cloud.labels(), CLASSES)
    assert sample.read_bytes() == before


def test_unchanged_labels_give_an_identical_file(sample):
    assert write_copy(read_cloud(sample), CLASSES).read_bytes() == sample.read_bytes()


def test_truncated_file_is_rejected(sample):
    content = sample.read_bytes()
    for length in range(0, len(content) - 8, 13):
        with pytest.raises(ValueError, match=rf"cut{sample.suffix}: .*(truncated|empty|damaged|no points)"):
            read_content(content[:length], "cut" + sample.suffix)


def test_file_with_the_wrong_suffix_is_rejected(sample):
    for suffix in {".las", ".ply", ".pcd", ".npy", ".txt"} - {sample.suffix.lower().replace("laz", "las")}:
        if (sample.suffix, suffix) != (".pts", ".txt"):
            with pytest.raises(ValueError, match=rf"other{suffix}: .*(give it the suffix|misnamed)"):
                read_content(sample.read_bytes(), "other" + suffix)


def test_invalid_output_is_rejected_and_nothing_is_written(sample):
    cloud, target = read_cloud(sample), Path("out" + sample.suffix)
    for output, field, message in [
        (sample, None, "is an input"),
        (Path("out.e57"), None, "must keep the format"),
        (target, "X", "is a coordinate"),
        (target, "my class", "new field's name"),
    ]:
        with pytest.raises(ValueError, match=message):
            cloud.check_labelled_output(output, [1], field)
        with pytest.raises(ValueError, match=message):
            cloud.write_labelled(output, NEW_LABELS, field)
    with pytest.raises(ValueError, match="12 integer labels"):
        cloud.write_labelled(target, NEW_LABELS[1:])
    assert os.listdir() == [sample.name]


def test_full_disk_keeps_the_old_output(sample):
    cloud = read_cloud(sample)
    size = (target := write_copy(cloud, NEW_LABELS)).stat().st_size
    target.write_bytes(b"old")
    for free_bytes in (0, size // 2, size - 1):
        with pytest.raises(OSError, match=f"too large: '{target}'"), limit_file_size(free_bytes):
            write_copy(cloud, NEW_LABELS)
        assert target.read_bytes() == b"old" and len(os.listdir()) == 2


@pytest.mark.parametrize(
    ("name", "offset", "count"),
    [
        ("old.las", 107, POINT_COUNT + 1),
        ("old.las", 107, 2**32 - 1),
        ("old.las", 100, 2**32 - 1),
        ("old.laz", 107, POINT_COUNT + 3),
        ("old.laz", 107, 2**32 - 1),
        ("a.las", 247, POINT_COUNT + 1),
        ("a.las", 243, 2**32 - 1),
        ("a.LAZ", 247, POINT_COUNT + 3),
        ("a.LAZ", 251, 2**31),
    ],
)
def test_las_header_with_excessive_count_is_rejected(name, offset, count):
    content = bytearray(save_sample(name).read_bytes())
    struct.pack_into("<I", content, offset, count)
    with pytest.raises(ValueError, match="truncated or damaged"):
        read_content(content, name)


@pytest.mark.parametrize("name", [name for name in SAVERS if ".la" not in name.lower()])
def test_huge_point_count_is_rejected(name):
    content = save_sample(name).read_bytes()
    for old in (b"vertex 12", b"POINTS 12", b"WIDTH 6", b"Class\n12"):
        content = content.replace(old, old + b"0" * 12)
    with pytest.raises(ValueError, match=r"truncated|damaged"):
        read_content(content.replace(b"(12,), }" + b" " * 12, b"(12000000000000,), }"), name)


def test_rust_panic_is_a_value_error(monkeypatch):
    def panic(*args, **options):
        raise type("PanicException", (BaseException,), {})("index out of bounds")

    monkeypatch.setattr(lazrs, "ParLasZipDecompressor", panic)
    with pytest.raises(ValueError, match=r"old\.laz: .*damaged.*out of bounds"):
        read_cloud(save_sample("old.laz"))


@pytest.mark.parametrize("field", [None, "predicted"])
@pytest.mark.parametrize(("point_format", "version"), [(3, "1.2"), (8, "1.4")])
def test_las_keeps_its_header_and_attributes(point_format, version, field):
    las = make_las(
        point_format, version, withheld=1, synthetic=np.arange(POINT_COUNT) % 2, gps_time=np.arange(POINT_COUNT) / 7
    )
    las.add_extra_dim(laspy.ExtraBytesParams("depth", "i2", scales=[0.1], offsets=[5], no_data=[-9]))
    las.depth = np.arange(POINT_COUNT) * 0.3
    copy = laspy.read(write_copy(read_content(las), NEW_LABELS, field, ".laz"))
    assert copy.header.are_points_compressed and copy.header.version == version
    assert_array_equal([copy.header.scales, copy.header.offsets], [las.header.scales, las.header.offsets])
    assert copy.vlrs[0].string == las.vlrs[0].string and copy.evlrs == las.evlrs
    for name in set(las.point_format.dimension_names) - {"classification"}:
        assert_array_equal(copy[name], las[name])
    assert copy[field or "classification"][0] == (-1 if field else CLASSES[0])  # withheld
    assert copy.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs[0].no_data == [-9]


def test_las_keeps_its_first_version_and_non_ascii_text():
    content = bytearray(read_content(make_las(1, "1.1")).path.read_bytes())
    content[25:31] = b"\0" + "Géo!".encode()
    assert write_copy(read_content(content, "a.las"), CLASSES).read_bytes() == content


def test_copy_of_copc_drops_the_stale_index():
    las = make_las()
    las.vlrs.insert(0, laspy.VLR("copc", 1, "", bytes(160)))
    las.evlrs.append(laspy.VLR("copc", 1000, "", bytes(32)))
    copy = laspy.read(write_copy(read_content(las), NEW_LABELS))
    assert [record.user_id for record in [*copy.vlrs, *copy.evlrs]] == ["LASF_Projection", "survey"]


def test_las_with_internal_waveforms_is_not_copied():
    las = make_las(4, "1.3")
    las.header.global_encoding.waveform_data_packets_internal = True
    with pytest.raises(ValueError, match="waveforms"):
        read_content(las).check_labelled_output(Path("out.las"), [1])


def test_las_class_zero_is_unlabelled():
    assert read_content(make_las(classification=0)).labels() is None
    assert read_content(make_las(classification=np.arange(POINT_COUNT))).labels().tolist() == NEW_LABELS.tolist()


@pytest.mark.parametrize(
    ("content", "code", "field"),
    [
        (make_las(3, "1.2"), 64, None),
        (make_las(), 0, None),
        (make_las(), 16, "return_number"),
        (make_records("u1"), 300, None),
        (make_records("f4"), 2**24 + 1, None),
        (make_records(), 2**31, "new"),
        (np.ones((POINT_COUNT, 3), np.int8), 128, None),
    ],
)
def test_class_that_does_not_fit_is_rejected(content, code, field):
    cloud = read_content(content)
    with pytest.raises(ValueError, match=rf"class {code} does not fit.*(new field|wider)"):
        cloud.check_labelled_output(Path("out" + cloud.path.suffix), [1, code], field)
    with pytest.raises(ValueError, match=f"class {code} does not fit"):
        write_copy(cloud, np.full(POINT_COUNT, code), field)


def test_unlabelled_points_never_become_a_class():
    target = write_copy(read_content(make_records("u4")), NEW_LABELS)
    assert np.load(target)["label"][0] == 2**32 - 1 and read_cloud(target).labels()[0] == -1
    narrow = make_records("u1")
    narrow["x"][0] = np.nan
    with pytest.raises(ValueError, match=r"no code for the points that stay unlabelled.*new field"):
        read_content(narrow).check_labelled_output(Path("out.npy"), [1])


@pytest.mark.parametrize(
    "content",
    [
        make_las(red=255, green=51, blue=0),
        make_las(red=65535, green=13107, blue=0),
        "//X Y Z R G B\n1 2 3 255 51 0\n",
        "x,y,z,Red,Green,Blue\n1,2,3,1.0,0.2,0\n",
        np.array([(1, 2, 3, (255, 51, 0))], [("x", "f4"), ("y", "f4"), ("z", "f4"), ("rgb", "u1", 3)]),
    ],
)
def test_color_is_normalized_to_the_unit_interval(content):
    inputs = read_content(content).inputs()
    assert_allclose([inputs[name][0] for name in ("red", "green", "blue")], [1, 0.2, 0], rtol=1e-6)


def make_pcd_header(fields, sizes, types, counts, points, data):
    return (
        f"# from a rover\nVERSION .7\nFIELDS {fields}\nSIZE {sizes}\nTYPE {types}\n"
        + (f"COUNT {counts}\n" if counts else "")
        + f"WIDTH {points}\nHEIGHT 1\nPOINTS {points}\nDATA {data}\n"
    )


@pytest.mark.parametrize(
    ("kind", "cell"), [("U", "4294914816"), ("F", "16724736"), ("F", str(np.uint32(0xFF3300).view("f4")))]
)
def test_ascii_pcd_keeps_packed_color_and_nan(kind, cell):
    header = make_pcd_header("x y z rgb", "4 4 4 4", f"F F F {kind}", None, 2, "ascii")
    cloud = read_content(f"{header}6277550.01  2 3 {cell}\nnan nan nan 0\n", "a.pcd")
    assert_array_equal(cloud.positions[:, 0], [6277550.01, np.nan])
    assert_allclose([values[0] for values in cloud.inputs().values()], [1, 0.2, 0], rtol=1e-6)
    header = make_pcd_header("x y z rgb label", "4 4 4 4 4", f"F F F {kind} I", None, 2, "ascii")
    assert write_copy(cloud, [5, -1]).read_text() == f"{header}6277550.01  2 3 {cell} 5\nnan nan nan 0 -1\n"


def test_compressed_pcd_keeps_fields_of_several_values_and_its_encoding():
    planes = np.random.default_rng(0).random(5 * POINT_COUNT, np.float32)
    packed = lzf.compress(planes.tobytes(), 999)
    header = make_pcd_header("pair x y z", "4 4 4 4", "F F F F", "2 1 1 1", POINT_COUNT, "binary_compressed").encode()
    cloud = read_content(header + struct.pack("<II", len(packed), planes.nbytes) + packed, "a.pcd")
    assert_array_equal(cloud.positions, planes[2 * POINT_COUNT :].reshape(3, POINT_COUNT).T)
    header, _, data = write_copy(cloud, NEW_LABELS).read_bytes().partition(b"DATA binary_compressed\n")
    assert header.startswith(b"# from a rover") and b"COUNT 2 1 1 1 1\n" in header
    assert lzf.decompress(data[8:], 999) == planes.tobytes() + NEW_LABELS.astype("<i4").tobytes()


@pytest.mark.parametrize("name", ["ascii.ply", "big.PLY"])
def test_ply_keeps_its_faces_and_comments(name):
    copy = PlyData.read(write_copy(read_cloud(save_sample(name)), NEW_LABELS, "predicted"))
    assert copy.header.replace("property int predicted\n", "") == PlyData.read(name).header
    assert [face.tolist() for face in copy["face"]["vertex_indices"]] == [[0, 1, 2], [1, 2, 3]]
    assert_array_equal(copy["vertex"]["predicted"], NEW_LABELS)


@pytest.mark.parametrize("name", ["ascii.ply", "little.ply", "ascii.pcd", "binary.pcd", "compressed.pcd"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda header: header.replace(b"scanner", "géomètre".encode()).replace(b"VERSION", b"# \xe9\nVERSION"),
        lambda header: b"\xef\xbb\xbf" + header,
        lambda header: header.replace(b"\n", b"\r\n"),
        lambda header: header.replace(b"\n", b"\r"),
        lambda header: header.replace(b"\n", b"\r\n", 2),
        lambda header: header.replace(b"\n", b" \n").replace(b" ", b" \t"),
        lambda header: header.replace(b"\n", b"\n\n" + b"comment\n" * 12 * header.startswith(b"ply"), 1),
        lambda header: (
            header.replace(b"VERSION 0.7", b"# .PCD v.5").replace(b"HEIGHT 2\n", b"").replace(b"WIDTH 6\n", b"")
        ),
        bytes.upper,
        bytes.lower,
    ],
)
def test_edited_header_is_read_and_kept(name, edit):
    header, data = re.fullmatch(rb"(?s)(.*?(?:end_header|DATA \w+)\n)(.*)", save_sample(name).read_bytes()).groups()
    cloud = read_content(content := edit(header) + data, name)
    assert_allclose(cloud.positions, XYZ, rtol=0, atol=1e-8)
    assert write_copy(cloud, CLASSES).read_bytes() == content
    copy = read_cloud(write_copy(cloud, NEW_LABELS, "predicted"))
    assert_array_equal([copy.labels(), copy.labels("predicted")], [CLASSES, NEW_LABELS])


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("little.ply", b"ushort", b"half", "header is invalid at 'property half intensity'"),
        ("ascii.ply", b"vertex 12", b"vertex -12", "element counts are -12"),
        ("binary.pcd", b"FIELDS x", b"FIELDS", "differ in length"),
        ("ascii.pcd", b"TYPE F F F U I\n", b"", "'TYPE' is missing"),
    ],
)
def test_invalid_header_names_the_cause(name, old, new, message):
    with pytest.raises(ValueError, match=message):
        read_content(save_sample(name).read_bytes().replace(old, new), name)


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd_fields_may_be_empty_and_have_punctuation(encoding):
    points = np.float32([[1, 9, 2, 3], [4, 9, 5, 6]])
    compressed = lzf.compress(points.T.tobytes(), 99)
    data = {
        "ascii": b"1 9 2 3\n4 9 5 6\n",
        "binary": points.tobytes(),
        "binary_compressed": struct.pack("<II", len(compressed), points.nbytes) + compressed,
    }[encoding]
    header = make_pcd_header("x _ range(m) y z _", "4 1 4 4 4 1", "F U F F F U", "1 0 1 1 1 0", 2, encoding)
    copy = read_cloud(write_copy(read_content(header.encode() + data, "a.pcd"), [5, -1]))
    assert copy.positions.tolist() == [[1, 2, 3], [4, 5, 6]] and copy.labels().tolist() == [5, -1]
    assert b"COUNT 1 0 1 1 1 0 1\n" in copy.path.read_bytes()


def test_paths_may_be_strings(sample):
    cloud, target = read_cloud(str(sample)), "out" + sample.suffix
    cloud.check_labelled_output(target, [1])
    cloud.write_labelled(target, NEW_LABELS)
    assert_array_equal(read_cloud(target).labels(), NEW_LABELS)


@pytest.mark.parametrize("name", sorted(set(SAVERS) - {"a.pts"}))
def test_format_with_field_names_ignores_columns(name):
    assert_allclose(read_cloud(save_sample(name), columns=["z", "y", "x"]).positions, XYZ, rtol=0, atol=1e-8)


def test_cloudcompare_ply_gets_a_scalar_field():
    types = [(name, "f4") for name in ("x", "y", "z", "scalar_Intensity", "scalar_Return_Number")]
    save_ply("a.ply", np.ones(POINT_COUNT, types))
    cloud = read_cloud(Path("a.ply"))
    assert list(cloud.inputs()) == ["intensity", "return_number"] and cloud.labels() is None
    assert_array_equal(PlyData.read(write_copy(cloud, NEW_LABELS))["vertex"]["scalar_Classification"], NEW_LABELS)


def test_unnamed_columns_are_selected_by_number():
    array = np.column_stack([XYZ, CLASSES])
    cloud = read_content(array)
    assert cloud.labels() is None and cloud.inputs() == {}
    assert_array_equal(cloud.labels("4"), CLASSES)
    assert_array_equal(np.load(write_copy(cloud, NEW_LABELS, suffix=".NPY")), np.column_stack([array, NEW_LABELS]))
    assert_array_equal(np.load(write_copy(cloud, NEW_LABELS, "4")), np.column_stack([XYZ, NEW_LABELS]))
    for field, message in [("3", "is a coordinate"), ("label", "from 4 to 5"), ("9", "from 4 to 5")]:
        with pytest.raises(ValueError, match=message):
            write_copy(cloud, NEW_LABELS, field)


@pytest.mark.parametrize(
    "template",
    [
        "x,y,z,label\n1.50,2,3,{}\n4,5,6e0,{}",
        '\ufeff"X";"Y";"Z";"Class"\r\n1,50;2;3;{}\r\n;;;\r\n\r\n4;5;6;{}\r\n',
        'Survey of 3 May,,,,\n\nnote,label,Z (m),Y (m),X (m)\n"a, ""b""",{},3,2,1.5\n# moved\n007,{},6,5,4\n',
        "# x y z label\n  1.5   2 3\t{}\n  4.0   5 6\t{}  \n",
        "# columns: label x y z\n{} 1.5 2 3\n{} 4 5 6\n",
        "# x y z label\n1.5, 2, 3, {}\n4, 5, 6, {}\n",
        "Easting\tNorthing\tElevation\tsite name\tlabel\r1.5\t2\t3\tCafé Nord\t{}\r4\t5\t6\t\t{}\r",
        "x y z label\n1\n1,5 2 3 {}\n1\n4 5 6 {}\n",
    ],
)
def test_text_copy_changes_only_the_label_bytes(template):
    cloud = read_content(template.format("1", "2"))
    assert cloud.positions.tolist() == [[1.5, 2, 3], [4, 5, 6]] and cloud.labels().tolist() == [1, 2]
    assert write_copy(cloud, [64, -1]).read_bytes() == template.format(64, -1).encode()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b'"x","y","z"\r\n,2,3\r\n1,2,3\r\n', b'"x","y","z","classification"\r\n,2,3,-1\r\n1,2,3,7\r\n'),
        (b"Caf\xe9\n,2,3\n1,2,3", b"Caf\xe9\n,2,3,-1\n1,2,3,7"),
        (b"\xef\xbb\xbfnan 2 3\n1 2 3\n", b"\xef\xbb\xbfnan 2 3 -1\n1 2 3 7\n"),
    ],
)
def test_text_gains_a_column_and_keeps_points_without_a_position(before, after):
    cloud = read_content(before)
    assert_array_equal(cloud.positions, [[np.nan, 2, 3], [1, 2, 3]])
    assert write_copy(cloud, [-1, 7]).read_bytes() == after


def test_empty_label_cells_are_unlabelled():
    assert read_content("x,y,z,label\n1,2,3,\n1,2,3,NaN\n1,2,3,NA\n1,2,3,2.000\n").labels().tolist() == [-1, -1, -1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,a,b,c\n1,2,3,4\n", "lacks the coordinates x, y and z; its fields are id, a, b, c"),
        ("x,y,z\n", "no points"),
        ("x,y,z\n1,2,3\n\n4,5\n", "line 4 has 2 cells"),
        ("x,y,z\n1,2,3\n4,five,6\n", "line 3: 'five' in column 'y'"),
        ("x;y;z\n1.5;2;3\n1,234;2;3\n", "line 3: '1,234'"),
        ("x,y,z\n1,2,3\n#DIV/0!,5,6\n", "line 3: '#DIV/0!'"),
        ("id,x,y,z\n#1,1,2,3\n2,4,5,6\n", "line 2 may be a comment or a point"),
        ("x,y,z,x\n1,2,3,4\n", "several columns are named 'x'"),
        ("1\t\t2\t\t3\n", "'2' is missing from every point"),
        ("1,2,3\n".encode("utf-16")[:-1], "not valid utf-16"),
        ("x,y,z,label\n1,2,3,2.5\n", "holds 2.5"),
        ("x,y,z,label\n1,2,3,inf\n", "holds inf"),
        ("x,y,z,label\n1,2,3,tree\n", "'tree'"),
        (XYZ[:, :2], "lacks the coordinates"),
        (np.ones((3, 500)), "a row for each point"),
        (np.ones((0, 3)), "no points"),
        (np.array([{}]), "pickled"),
    ],
)
def test_error_names_the_file_and_the_cause(content, message):
    with pytest.raises(ValueError, match=rf"^a\.(csv|npy): .*{message}"):
        read_content(content).labels()


def test_missing_field_suffix_or_file_is_named():
    with pytest.raises(ValueError, match="no field 'truth'; its fields are x, y, z, intensity, label"):
        read_content(make_records()).labels("truth")
    with pytest.raises(ValueError, match=r"'\.e57' is not the suffix.*\.laz"):
        read_content("1 2 3", "a.e57")
    with pytest.raises(FileNotFoundError, match=r"gone\.laz"):
        read_cloud(Path("gone.laz"))


def test_library_is_imported_only_for_its_format():
    script = (
        "import pathlib, sys; from vicinal.files.clouds import read_cloud; read_cloud(pathlib.Path('a.pts'));"
        "sys.exit(bool({'laspy', 'plyfile', 'pypcd4'} & set(sys.modules)))"
    )
    save_sample("a.pts")
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


RETURN_FIELDS = ["intensity", "return_number", "number_of_returns"]
COLOR_FIELDS = ["red", "green", "blue"]
DATA_DIRECTORY = Path(os.environ["VICINAL_DATA"]).resolve() if "VICINAL_DATA" in os.environ else None


@pytest.mark.skipif(DATA_DIRECTORY is None, reason="VICINAL_DATA does not name the directory of real scans")
@pytest.mark.parametrize(
    ("pattern", "point_count", "missing_position_count", "inputs", "classes"),
    [
        ("ign_tiles/*.laz", 405_937, 0, RETURN_FIELDS, {1, 2, 3, 4, 5, 6, 64}),
        ("lone-star.laz", 518_862, 0, RETURN_FIELDS, set()),
        ("autzen-bmx-m3c2.txt", 103, 0, RETURN_FIELDS + COLOR_FIELDS, {2}),
        ("b9_training.ply", 22_300, 0, COLOR_FIELDS, {-1, 0, 1, 2}),
        ("room_scan1.pcd", 112_586, 0, [], set()),
        ("table_scene_mug_stereo_textured.pcd", 307_200, 97_920, COLOR_FIELDS, set()),
    ],
)
def test_real_scans_are_read_and_copied(pattern, point_count, missing_position_count, inputs, classes):
    clouds = [read_cloud(path) for path in DATA_DIRECTORY.glob(pattern)]
    assert sum(len(cloud.positions) for cloud in clouds) == point_count
    assert sum(np.isnan(cloud.positions).any(axis=1).sum() for cloud in clouds) == missing_position_count
    assert {code for cloud in clouds if cloud.labels() is not None for code in np.unique(cloud.labels())} == classes
    for cloud in clouds:
        labels = np.where(np.isnan(cloud.positions[:, 0]), -1, np.arange(len(cloud.positions)) % 6 + 1)
        copy = read_cloud(write_copy(cloud, labels))
        assert_array_equal(copy.labels(), labels)
        assert_array_equal(copy.positions, cloud.positions)
        assert list(cloud.inputs()) == inputs
        np.testing.assert_equal(copy.inputs(), cloud.inputs())
