"""Small point-cloud files, written to the working directory."""

from pathlib import Path

import laspy
import numpy as np
from laspy.vlrs.vlrlist import VLRList
from plyfile import PlyData, PlyElement
from pypcd4 import Encoding, PointCloud

from vicinal.files.clouds import read_cloud

POINT_COUNT = 12
XYZ = np.array([770500.0, 6277550.0, 20.0]) + np.arange(POINT_COUNT)[:, None] * [0.01, 0.25, 1.5]
INTENSITY = np.arange(POINT_COUNT) * 100
CLASSES = np.arange(POINT_COUNT) % 3 + 1
NEW_LABELS = np.array([-1, *range(1, POINT_COUNT)])


def make_records(label="i4"):
    types = [("x", "f8"), ("y", "f8"), ("z", "f8"), ("intensity", "u2"), ("label", label)]
    return np.rec.fromarrays([*XYZ.T, INTENSITY, CLASSES], types).view(np.ndarray)


def make_las(point_format=7, version="1.4", **fields):
    las = laspy.create(point_format=point_format, file_version=version)
    las.header.scales, las.header.offsets = np.full(3, 0.01), np.array([770000.0, 6277000.0, 0.0])
    las.x, las.y, las.z = XYZ.T
    for name, values in {"intensity": INTENSITY, "classification": CLASSES, **fields}.items():
        las[name] = np.broadcast_to(values, POINT_COUNT)
    las.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr('PROJCS["Lambert-93"]'))
    if version == "1.4":
        las.evlrs = VLRList([laspy.VLR("survey", 7, "notes", b"flown in spring")])
    return las


def save_ply(path, vertices, **options):
    faces = np.array([([0, 1, 2],), ([1, 2, 3],)], [("vertex_indices", "i4", 3)])
    elements = [PlyElement.describe(vertices, "vertex", comments=["scan"]), PlyElement.describe(faces, "face")]
    PlyData(elements, comments=["by a scanner"], obj_info=["site 4"], **options).write(path)


def save_pcd(path, points, encoding):
    names = points.dtype.names
    cloud = PointCloud.from_points([points[name] for name in names], names, [points.dtype[name] for name in names])
    cloud.metadata = cloud.metadata.derive(width=len(points) // 2, height=2, viewpoint=(1, 2, 3, 0, 1, 0, 0))
    cloud.save(path, encoding)


SAVERS = {
    "a.las": lambda path: make_las().write(path),
    "a.LAZ": lambda path: make_las().write(path),
    "old.las": lambda path: make_las(3, "1.2").write(path),
    "old.laz": lambda path: make_las(3, "1.2").write(path),
    "ascii.ply": lambda path: save_ply(path, make_records(), text=True),
    "little.ply": lambda path: save_ply(path, make_records(), byte_order="<"),
    "big.PLY": lambda path: save_ply(path, make_records(), byte_order=">"),
    "ascii.pcd": lambda path: save_pcd(path, make_records(), Encoding.ASCII),
    "binary.pcd": lambda path: save_pcd(path, make_records(), Encoding.BINARY),
    "compressed.pcd": lambda path: save_pcd(path, make_records(), Encoding.BINARY_COMPRESSED),
    "a.npy": lambda path: np.save(path, make_records()),
    "a.pts": lambda path: np.savetxt(
        path, make_records(), "%s", header=f"//X Y Z Intensity Class\n{POINT_COUNT}", comments=""
    ),
}


def save_sample(name):
    SAVERS[name](Path(name))
    return Path(name)


def read_content(content, name="a.csv", columns=None):
    if isinstance(content, np.ndarray):
        np.save(name := "a.npy", content)
    elif isinstance(content, laspy.LasData):
        content.write(name := "a.las")
    else:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_cloud(Path(name), columns=columns)


def write_copy(cloud, labels, field=None, suffix=None):
    target = Path("out" + (suffix or cloud.path.suffix))
    cloud.write_labelled(target, np.asarray(labels), field)
    return target
