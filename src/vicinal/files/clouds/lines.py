"""Points stored as text, of which a copy changes one cell each. Delimited text, PLY and PCD share it."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vicinal.files.clouds.dialect import Dialect
from vicinal.files.clouds.numerals import NumberFormat, detect_number_format
from vicinal.files.clouds.table import LabelUpdate, Table

NUMBER_FORMAT_SAMPLE_SIZE = 500
BOM_AS_LATIN1 = codecs.BOM_UTF8.decode("latin-1")
WHITESPACE = Dialect(has_quotes=False)
LINE_END = re.compile(r"\r\n?|\n")


class Document(NamedTuple):
    """A file's records with their line ends. A record is one line, or several if a quoted cell spans them."""

    records: list[str]
    encoding: str

    def get_line_number(self, record_index: int) -> int:
        return 1 + sum(len(LINE_END.findall(record)) for record in self.records[:record_index])

    def find_nonblank_indices(self, start: int) -> list[int]:
        return [index for index in range(start, len(self.records)) if self.records[index].strip()]


def read_document(path: Path) -> Document:
    """Read UTF-8, or UTF-16 or UTF-32 by the byte-order mark. The bytes of other encodings survive a copy."""
    with path.open("rb") as binary_file:
        encoding = json.detect_encoding(binary_file.read(4))
    with path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
        try:
            return Document(file.readlines(), encoding)
        except UnicodeError as error:
            raise ValueError(f"it is binary, truncated or damaged: it is not valid {encoding} text") from error


def read_header_lines(path: Path, last_keyword: str) -> list[str]:
    """Read the header of a file whose data may be binary. Latin-1 maps each byte to one character and back."""
    lines = []
    with path.open(encoding="latin-1", newline="") as file:
        for line in file:
            lines.append(line)
            if line.lower().split()[:1] == [last_keyword.lower()] and line.endswith(("\r", "\n")):
                return lines
    raise ValueError(f"the file is truncated: its header has no {last_keyword} line")


class TextTable(Table):
    """A document whose records at `point_indices` are points with `column_count` cells each."""

    def __init__(self, document: Document, dialect: Dialect, point_indices: Sequence[int], column_count: int) -> None:
        if not point_indices:
            raise ValueError("it has no points")
        self.document, self.point_indices = document, point_indices
        self.points = [document.records[index] for index in point_indices]
        self.dialect = dialect._replace(has_quotes=dialect.has_quotes and any('"' in point for point in self.points))
        for index, cells in zip(point_indices, self.dialect.parse_records(self.points)):
            if len(cells) != column_count:
                raise ValueError(
                    f"line {document.get_line_number(index)} has {len(cells)} cells, not {column_count}, "
                    f"so the file is truncated or its rows differ in length: {document.records[index].strip()[:80]!r}"
                )
        sample = self.points[:: max(len(self.points) // NUMBER_FORMAT_SAMPLE_SIZE, 1)]
        self.number_format = detect_number_format(cell for row in self.dialect.parse_records(sample) for cell in row)
        self._columns: dict[int, np.ndarray] = {}

    def add_column_to_header(self, records: list[str], name: str) -> None:
        """Edit the header in `records`."""

    def read_column(self, name: str) -> np.ndarray:
        index = self.get_column_index(name)
        if index not in self._columns:
            self._columns[index] = self._parse_column(index)
        return self._columns[index]

    def write_copy(self, target: Path, update: LabelUpdate) -> None:
        records = self.document.records.copy()
        labels = zip(np.compress(update.mask, self.point_indices).tolist(), update.values[update.mask].tolist())
        if update.name in self.names:
            column_index = self.get_column_index(update.name)
            for index, label in labels:
                records[index] = self.dialect.replace_cell(records[index], column_index, str(label))
        else:
            for index, label in labels:
                records[index] = self.dialect.append_cell(records[index], str(label))
            self.add_column_to_header(records, update.name)
        with target.open("w", encoding=self.document.encoding, errors="surrogateescape", newline="") as file:
            file.writelines(records)

    def _parse_column(self, index: int) -> np.ndarray:
        if self.number_format == NumberFormat() and not self.dialect.has_quotes:
            with suppress(ValueError):  # the fast path handles plain numbers only
                return np.loadtxt(self.points, comments=None, delimiter=self.dialect.separator, usecols=index, ndmin=1)
        return np.fromiter(self._parse_cells(index), np.float64)

    def _parse_cells(self, column_index: int) -> Iterator[float]:
        for index, cells in zip(self.point_indices, self.dialect.parse_records(self.points)):
            try:
                yield self.number_format.parse_number(cells[column_index])
            except ValueError as error:
                hint = self.missing_axes_hint if self.is_numbered and column_index < 3 else ""
                raise ValueError(
                    f"line {self.document.get_line_number(index)}: {cells[column_index][:80]!r} "
                    f"in column {self.names[column_index]!r} {error}{hint}"
                ) from None


class TypedTextTable(TextTable):
    """Text whose header declares each column's dtype. It is read in float64, which keeps map coordinates exact."""

    def __init__(self, document: Document, point_indices: Sequence[int], dtype: np.dtype) -> None:
        self.names, self.dtype = list(dtype.names or ()), dtype
        super().__init__(document, WHITESPACE, point_indices, len(self.names))

    def get_dtype(self, name: str) -> np.dtype:
        return self.dtype[name]
