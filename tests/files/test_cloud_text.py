"""Dialects of delimited text, and unnamed columns."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.cloud_samples import read_content, write_copy
from vicinal.files.clouds import read_cloud


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "template",
    [
        "x,y,z,label\nm,m,m,\n1234.5,2,3,{}\n4,5,6,{}\n",
        "x y z label\n[m] [m] [m] [1]\n1234.5 2 3 {}\n4 5 6 {}\n",
        "X (m) Y (m) Z (m) Class\n1234.5 2 3 {}\n4 5 6 {}\n",
        'note,x,y,z,label\n"two\r\n\r\n# lines, ""quoted""",1234.5,2,3,{}\n"",4,5,6,"{}"\n',
        '"Easting\n(m)","Northing\n(m)","Elev\n(m)",label,note\n1234.5,2,3,{},"a\nb"\n4,5,6,{},12" pipe\n',
        'x, y, z, note, label\n1234.5, 2, 3, "a, b", {} \n4, 5, 6, "c" , {}\n',
        'x y z note label\n1234.5 2 3 " a  b" {}\n  4\t5 6 "" {}\n',
        "x\ty\tz\tname\tlabel\n1234.5\t2\t3\tPole 1\t{}\n4\t5\t6\tPole 2\t{}\n",
        'x,y,z,label\n"1,234.5",2,3,{}\n4,5,6,{}\n',
        "x;y;z;label\n1.234,5;2;3;{}\n4;5;6;{}\n",
        "x\ty\tz\tlabel\n1\xa0234,5\t2\t3\t{}\n4\t5\t6\t{}\n",
        "x;y;z;label\n1'234.5;2;3;{}\n4;5;6;{}\n",
        "x;y;z;version;label\n1234,5;2,0;3;1.2;{}\n4;5;6;;{}\n",
        "ｘ,ｙ,ｚ（ｍ）,label\n１２３４．５,2,3,{}\n4,5,6,{}\n\x1a",
        "Origin,1,2,3,\n,,,,\nP,N,E,H,label\nP1,2,1234.5,3,{}\nP2,5,4,6,{}\n",
        "Scanner at 1 2 3\nPOINT_X POINT_Y POINT_Z label\n1234.5 2 3 {}\n4 5 6 {}\n",
        "```csv\nx_m,y_m,z_m,note,label\n1234.5,2,3,a\0,{}\n4,5,6,b,{}\n```\n",
        '# a stray ,"quote\nx,y,z,label\n1234.5,2,3,{}\n4,5,6,{}\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_is_read_and_copied_exactly(template, encoding):
    cloud = read_content(template.format(1, 2).encode(encoding))
    assert cloud.positions.tolist() == [[1234.5, 2, 3], [4, 5, 6]] and cloud.labels().tolist() == [1, 2]
    assert write_copy(cloud, [64, -1]).read_bytes() == template.format(64, -1).encode(encoding)
    copy = read_cloud(write_copy(cloud, [64, -1], "predicted"))
    assert copy.labels().tolist() == [1, 2] and copy.labels("predicted").tolist() == [64, -1]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x,y,z\nm,m,m\n1.5,2,3\n", "x,y,z,classification\nm,m,m,\n1.5,2,3,7\n"),
        ("0,1,2\n1.5,2,3\n", "0,1,2,3\n1.5,2,3,7\n"),
        ("Survey 3 5 2020\n1.5 2 3\n", "Survey 3 5 2020\n1.5 2 3 7\n"),
    ],
)
def test_header_rows_stay_consistent_with_an_added_column(content, expected):
    cloud = read_content(content + content.splitlines(keepends=True)[-1])
    assert cloud.positions.tolist() == [[1.5, 2, 3]] * 2
    assert write_copy(cloud, [7, 7]).read_text() == expected + expected.splitlines(keepends=True)[-1]


def test_unused_column_does_not_set_the_decimal_mark():
    assert read_content("x;y;z;serial\n1.234;2.500;3.000;10.200.300\n").positions.tolist() == [[1.234, 2.5, 3]]


def test_decimal_commas_between_spaces_are_not_separators():
    assert read_content("1,5 200,5 300,5\n").positions.tolist() == [[1.5, 200.5, 300.5]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ncols 3\nnrows 2\nxllcorner 0\nyllcorner 0\ncellsize 1\n1.5 2 3\n4 5 6\n", "raster grid"),
        ("NROWS 1\r\nNCOLS 3\r\nCELLSIZE 1\r\n1.5 2 3\r\n", "raster grid"),
        ("north: 9\nsouth: 0\neast: 9\nwest: 0\nrows: 1\ncols: 3\n1.5 2 3\n", "raster grid"),
        ("DSAA\n3 2\n0 1\n0 1\n1 6\n1.5 2 3\n4 5 6\n", "raster grid"),
        (np.full((100, 100), 0.5), "raster.*--columns"),
        ("1,6277550.5,770500.25,21.5,GND\n7,6277551,770501,22,TREE\n", "point numbers.*--columns"),
        ("1 50 70 21.5\n2 50 75 22.5\n3 55 70 22.5\n", "point numbers.*--columns"),
        ("1,5000,6000,100,2\n2,5010,6000,101,2\n", "point numbers.*--columns"),
        ("P1,1.5,2,3,GND,wet\nP2,4,5,6,GND\nP3,7,8,9,GND\n", "line 1 has 6 cells"),
        (",0,1,2\n0,1.5,2,3\n1,4,5,6\n", "point numbers.*--columns"),
        (np.array([[1, 2.5, 3, 4], [2, 5, 6, 7]]), "point numbers.*--columns"),
        ("P1,6277550.5,770500.25,21.5\n", "'P1' in column '1'.*--columns"),
        ("a,b,c\n1,2,3\n", "lacks the coordinates.*--columns"),
        ("abc,2,3\n4,5,6\n", "line 1: 'abc'"),
        ("x,y,z\n1 m,2 m,3 m\n4,5,6\n", "line 2: '1 m'"),
        ('x,y,z,note\n1,2,3,"a\nb"\n4,?,6,c\n', r"line 4: '\?'"),
        ('x,y,z,note\n1,2,3,a\n4,5,6,"oak\n7,8,9,elm\n', "line 3 opens a quote that is not closed"),
        ('x,y,z,note\n1,2,3,"\n4,5,6,"\n7,8,9,elm\n', "line 2 opens a quoted cell that contains other points"),
        ("name,x,y,z\na,1,2,3\nb,4,5,6\nTotal,5,7,9\n", "line 4 may be a row of totals"),
        ("x;y;z\n1.5;2;3\n1,234;2;3\n", "line 3: '1,234' in column 'x' is ambiguous"),
    ],
)
def test_ambiguous_file_names_the_cause(content, message):
    with pytest.raises(ValueError, match=message):
        read_content(content, "a.asc")


@pytest.mark.parametrize(
    "content",
    [
        "1,2.5,1.5,3,9\n2,5,4,6,8\n",
        "1,2.5,1.5,3,9,\n2,5,4,6,8,\n",
        "a,b,c,d,e\n-,m,m,m,-\n1,2.5,1.5,3,9\n2,5,4,6,8\n",
        "id,x,y,z,code\n1,2.5,1.5,3,9\n2,5,4,6,8\n",
        np.array([[1, 2.5, 1.5, 3, 9], [2, 5, 4, 6, 8]]),
    ],
)
def test_columns_argument_sets_the_field_names(content):
    columns = ["number", "northing", "easting", "z", "label"]
    cloud = read_content(content, columns=columns)
    assert cloud.positions.tolist() == [[1.5, 2.5, 3], [4, 5, 6]] and cloud.labels().tolist() == [9, 8]
    assert read_cloud(write_copy(cloud, [3, -1]), columns=columns).labels().tolist() == [3, -1]
    with pytest.raises(ValueError, match=r"--columns has 3 names, but the file has [56] columns"):
        read_content(content, columns=["x", "y", "z"])


def test_grid_with_integer_coordinates_needs_no_names():
    assert read_content("0 0 3.5 1\n1 0 3.5 2\n0 1 3.5 1\n1 1 3.5 2\n").positions[:, 0].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("has_label", [False, True])
@pytest.mark.parametrize("attributes", ["", "i", "rgb", "irgb"])
@pytest.mark.parametrize("min_intensity", [-2048, 0])
def test_pts_has_intensity_and_color(attributes, has_label, min_intensity):
    rng = np.random.default_rng(0)
    columns = {"i": rng.integers(min_intensity, 256, 99), **dict(zip("rgb", rng.integers(0, 256, (3, 99))))}
    labels = rng.integers(-1, 9, 99)
    rows = np.column_stack([rng.random((99, 3)), *map(columns.get, attributes), *[labels] * has_label])
    np.savetxt("a.pts", rows, "%g", header="99", comments="")
    cloud = read_cloud("a.pts")
    assert "".join(name[0] for name in cloud.inputs()) == attributes
    for name, values in cloud.inputs().items():
        assert_allclose(values, columns[name[0]] / (1 if name == "intensity" else 255), rtol=1e-6)
    assert_array_equal(read_cloud(write_copy(cloud, labels)).labels(str(rows.shape[1] + 1)), labels)


@pytest.mark.parametrize(
    ("header", "scales"),
    [
        ("X (ft),Y (ft),Z (ft)", [0.3048] * 3),
        ("x_mm,y_mm,z", [0.001] * 3),
        ("x,y,z\nUS ft,US ft,[m]", [1200 / 3937, 1200 / 3937, 1]),
        ("x,y,z", None),
        ("x,y,z (ft)", None),
    ],
)
def test_header_may_declare_units(header, scales):
    cloud = read_content(f"{header}\n1,1,1\n")
    assert_array_equal(cloud.get_metric_positions(), scales and [scales])


def test_longitude_and_latitude_are_projected():
    metric = read_content("lat,lon,alt (ft)\n0,10,100\n0,10.001,100\n,,5\n").get_metric_positions()
    assert_allclose(metric[:2], [[0, 0, 30.48], [6378137 * np.radians(0.001), 0, 30.48]], atol=1e-6)
    assert not np.isfinite(metric[2]).all()


COORDINATES = st.floats(-1e7, 1e7).map(lambda value: f"{value:.3f}")


@given(
    rows=st.lists(
        st.tuples(COORDINATES, st.text('a é"\n\r,;|\t#', max_size=6), COORDINATES, COORDINATES), min_size=1, max_size=4
    ),
    delimiter=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_copy_agrees_with_the_csv_module(rows, delimiter, quoting):
    def format_csv(label):
        writer = csv.writer(buffer := io.StringIO(), delimiter=delimiter, quoting=quoting)
        writer.writerows([("x", "note", "y", "z", "label"), *((*row, label) for row in rows)])
        return buffer.getvalue().encode()

    cloud = read_content(format_csv(1))
    assert cloud.positions.tolist() == [[float(x), float(y), float(z)] for x, _, y, z in rows]
    assert write_copy(cloud, [25] * len(rows)).read_bytes() == format_csv(25)
