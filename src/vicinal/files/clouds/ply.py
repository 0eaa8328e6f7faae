"""PLY, through plyfile."""

import io
import re
from pathlib import Path

import numpy as np
from plyfile import PlyData, PlyElement, PlyHeaderParseError, PlyProperty

from vicinal.files.clouds.lines import BOM_AS_LATIN1, TypedTextTable, read_document, read_header_lines
from vicinal.files.clouds.table import LabelUpdate, RecordTable, Table, check_complete

ELEMENT = re.compile(r"(element \S+ )(\S+)$")


class Header:
    """The header as stored, and in the normal form that plyfile requires: ASCII, with uniform line ends."""

    def __init__(self, path: Path) -> None:
        self.lines = read_header_lines(path, "end_header")
        statements = [_normalize_statement(line) for line in self.lines]
        self.normalized = _encode_statements(statements)
        counts = {index: match[2] for index, line in enumerate(statements) if (match := ELEMENT.match(line))}
        if not all(count.isdigit() for count in counts.values()):
            raise ValueError(f"its header is invalid: the element counts are {', '.join(counts.values())}")
        self.counts = [int(count) for count in counts.values()]
        try:  # plyfile allocates by the counts, so it first parses the header with counts of zero
            self.layout = PlyData.read(io.BytesIO(_encode_statements([ELEMENT.sub(r"\g<1>0", s) for s in statements])))
        except PlyHeaderParseError as error:
            statement = [*filter(None, statements), ""][error.line - 1]
            raise ValueError(f"its header is invalid at {statement[:80]!r}: {error.message}") from error
        if "vertex" not in self.layout:
            raise ValueError(f"it has no 'vertex' element, only {[element.name for element in self.layout]}")
        self.vertex_index = self.layout.elements.index(self.layout["vertex"])
        self.vertex_end_line = [*counts, len(statements) - 1][self.vertex_index + 1]

    def add_vertex_property(self, lines: list[str], name: str) -> None:
        line = lines[self.vertex_end_line]
        line_end = line[len(line.rstrip("\r\n")) :]
        lines[self.vertex_end_line] = f"property int {name}{line_end}{line}"


class NormalizedFile(io.BufferedReader):
    """Reads the normalized header, then the file's data. plyfile is fast only on a file that it can memory-map."""

    def __init__(self, path: Path, header: Header) -> None:
        super().__init__(io.FileIO(path))
        self._header = io.BytesIO(header.normalized)
        self.seek(sum(map(len, header.lines)))

    def read(self, size: int | None = -1) -> bytes:
        return self._header.read(size) or super().read(size)


class BinaryTable(RecordTable):
    def __init__(self, path: Path, header: Header) -> None:
        with NormalizedFile(path, header) as file:
            self.header, self.ply, self.trailing_bytes = header, PlyData.read(file), file.read()
        super().__init__(np.asarray(self.ply["vertex"].data))

    def write_copy(self, target: Path, update: LabelUpdate) -> None:
        header_lines, properties = self.header.lines.copy(), list(self.ply["vertex"].properties)
        if update.name not in self.names:
            self.header.add_vertex_property(header_lines, update.name)
            properties.append(PlyProperty(update.name, "int"))
        vertex = PlyElement("vertex", properties, len(self.records))
        vertex.data = self.make_updated_records(update)
        ply = PlyData(
            [vertex if element.name == "vertex" else element for element in self.ply], False, self.ply.byte_order
        )
        ply.write(buffer := io.BytesIO())
        with target.open("wb") as file:
            data = buffer.getbuffer()[len(ply.header) + 1 :]
            file.writelines(["".join(header_lines).encode("latin-1"), data, self.trailing_bytes])


class AsciiTable(TypedTextTable):
    """plyfile would round map coordinates to a declared `float`, and reformat every number."""

    def __init__(self, path: Path, header: Header) -> None:
        document, counts, dtype = read_document(path), header.counts, header.layout["vertex"].dtype()
        indices = document.find_nonblank_indices(len(header.lines))
        check_complete(sum(counts), len(indices), "lines of data")
        if len(indices) > sum(counts):
            raise ValueError(f"line {indices[sum(counts)] + 1} is beyond the elements that the header counts")
        if dtype.hasobject:
            raise ValueError("its vertices have a list property, which only binary PLY can keep; save it as binary")
        super().__init__(document, indices[sum(counts[: header.vertex_index]) :][: counts[header.vertex_index]], dtype)
        self.header = header

    def add_column_to_header(self, records: list[str], name: str) -> None:
        self.header.add_vertex_property(records, name)


def read_table(path: Path) -> Table:
    header = Header(path)
    min_size = sum(count * max(len(element.properties), 1) for count, element in zip(header.counts, header.layout))
    check_complete(min_size, path.stat().st_size, "bytes or more")
    if not header.counts[header.vertex_index]:
        raise ValueError("it has no points")
    table = AsciiTable(path, header) if header.layout.text else BinaryTable(path, header)
    if any(name.startswith("scalar_") for name in table.names):
        table.default_label_field = "scalar_Classification"  # CloudCompare loads the fields with this prefix
    return table


def _normalize_statement(line: str) -> str:
    """Return an empty string for a comment. Only a property's name is case-sensitive."""
    words = line.removeprefix(BOM_AS_LATIN1).encode("ascii", "backslashreplace").decode().split()
    keywords = [word.lower() for word in words]
    if keywords[:1] in (["comment"], ["obj_info"]):
        return ""
    return " ".join([*keywords[:-1], words[-1]] if keywords[:1] == ["property"] else keywords)


def _encode_statements(statements: list[str]) -> bytes:
    return "".join(f"{statement}\n" for statement in statements if statement).encode()
