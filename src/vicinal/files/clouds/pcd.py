"""PCD, through pypcd4."""

import io
import struct
from pathlib import Path
from typing import cast

import lzf
from pypcd4 import Encoding, MetaData, PointCloud

from vicinal.files.clouds.lines import BOM_AS_LATIN1, WHITESPACE, TypedTextTable, read_document, read_header_lines
from vicinal.files.clouds.table import LabelUpdate, RecordTable, Table, check_complete, check_point_count

BLOCK_SIZES = struct.Struct("<II")
MAX_LZF_RATIO = 88


class Header:
    """The header as stored, and its `metadata` without the empty fields that pypcd4 rejects."""

    def __init__(self, path: Path) -> None:
        self.lines = read_header_lines(path, "DATA")
        rows = [line.removeprefix(BOM_AS_LATIN1).partition("#")[0].split() for line in self.lines]
        self.line_indices = {row[0].upper(): index for index, row in enumerate(rows) if row}
        try:
            self.metadata = _make_metadata({keyword: rows[index][1:] for keyword, index in self.line_indices.items()})
            check_complete(sum(self.metadata.count), path.stat().st_size, "values per point or more")
            self.dtype = self.metadata.build_dtype()
        except KeyError as error:
            raise ValueError(f"its header is invalid: {error} is missing or unsupported") from error
        except ValueError as error:
            raise ValueError(f"its header is invalid: {' '.join(str(error).split()[:24])}") from error

    def add_field(self, lines: list[str], name: str) -> None:
        for keyword, value in {"FIELDS": name, "SIZE": "4", "TYPE": "I", "COUNT": "1"}.items():
            if (index := self.line_indices.get(keyword)) is not None:
                entry, mark, comment = lines[index].partition("#")
                lines[index] = WHITESPACE.append_cell(entry, value) + (f" #{comment}" if mark else "")


class BinaryTable(RecordTable):
    def __init__(self, path: Path, header: Header) -> None:
        self.header, metadata = header, header.metadata
        self.is_compressed = metadata.data != Encoding.BINARY
        data = path.read_bytes()[sum(map(len, header.lines)) :]
        size = metadata.points * header.dtype.itemsize
        if self.is_compressed:
            check_complete(BLOCK_SIZES.size, len(data), "bytes of data or more")
            compressed_size, uncompressed_size = BLOCK_SIZES.unpack_from(data)
            if uncompressed_size != size or size > compressed_size * MAX_LZF_RATIO:
                raise ValueError(f"the file is damaged: its data cannot hold the {metadata.points:,} declared points")
            size = BLOCK_SIZES.size + compressed_size
        check_complete(size, len(data), "bytes of data")
        # pypcd4 reads the header again, and cuts a field's name at its first punctuation mark.
        anonymous = metadata.derive(fields=tuple(f"field{index}" for index in range(len(metadata.fields))))
        file = cast(io.BufferedReader, io.BytesIO(anonymous.compose_header().encode() + data))
        super().__init__(PointCloud.from_fileobj(file).pc_data.view(header.dtype))

    def write_copy(self, target: Path, update: LabelUpdate) -> None:
        # pypcd4's writer drops comments, and changes the encoding of data that does not compress.
        records, lines = self.make_updated_records(update), self.header.lines.copy()
        if update.name not in self.names:
            self.header.add_field(lines, update.name)
        if self.is_compressed:
            # pypcd4 splits a field of several values at other offsets than PCL. The same split restores the bytes.
            planes = b"".join(records[name].tobytes() for name in records.dtype.names or ())
            compressed = lzf.compress(planes, len(planes) + len(planes) // 16 + 64)
            data = BLOCK_SIZES.pack(len(compressed), len(planes)) + compressed
        else:
            data = records.tobytes()
        target.write_bytes("".join(lines).encode("latin-1") + data)


class AsciiTable(TypedTextTable):
    """pypcd4 would round its output to ten decimals, which turns packed colours black."""

    def __init__(self, path: Path, header: Header) -> None:
        document = read_document(path)
        indices = document.find_nonblank_indices(len(header.lines))
        check_point_count(header.metadata.points, len(indices))
        super().__init__(document, indices, header.dtype)
        self.header = header

    def add_column_to_header(self, records: list[str], name: str) -> None:
        self.header.add_field(records, name)


def read_table(path: Path) -> Table:
    header = Header(path)
    metadata = header.metadata
    if not metadata.points:
        raise ValueError("it has no points")
    if metadata.width * metadata.height != metadata.points:
        raise ValueError(f"its WIDTH {metadata.width} × HEIGHT {metadata.height} is not its POINTS {metadata.points}")
    return (AsciiTable if metadata.data == Encoding.ASCII else BinaryTable)(path, header)


def _make_metadata(entries: dict[str, list[str]]) -> MetaData:
    """Versions before 0.7 may omit COUNT, WIDTH and HEIGHT."""
    names, types = entries["FIELDS"], [letter.upper() for letter in entries["TYPE"]]
    sizes, counts = entries["SIZE"], entries.get("COUNT", ["1"] * len(names))
    if not len(names) == len(types) == len(sizes) == len(counts):
        raise ValueError("FIELDS, SIZE, TYPE and COUNT differ in length")
    # Each padding field is named "_", and a dtype needs distinct names.
    names = [name * (index + 1) if name == "_" else name for index, name in enumerate(names)]
    fields = [field for field in zip(names, sizes, types, counts) if int(field[1]) and int(field[3])]
    values = {keyword.lower(): " ".join(entries[keyword]).lower() for keyword in entries}
    height = int(values.get("height", 1))
    width = int(values["width"]) if "width" in values else int(values["points"]) // max(height, 1)
    arguments: dict = dict(zip(("fields", "size", "type", "count"), zip(*fields)))  # pydantic converts the strings
    arguments.update(width=width, height=height, points=values.get("points", width * height), data=values["data"])
    return MetaData(**arguments)
