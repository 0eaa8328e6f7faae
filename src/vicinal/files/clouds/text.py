"""Delimited text."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vicinal.files.clouds.columns import COLUMNS_HINT, infer_pts_aliases, name_columns, number_columns
from vicinal.files.clouds.dialect import Dialect
from vicinal.files.clouds.layout import COMMENT, POINT_COUNT, count_numbers, detect_dialect, detect_layout, is_content
from vicinal.files.clouds.lines import LINE_END, Document, TextTable, read_document
from vicinal.files.clouds.names import find_axes
from vicinal.files.clouds.numerals import is_missing
from vicinal.files.clouds.table import Table, check_point_count

# The headers of ESRI, GRASS and Surfer grids.
RASTER_HEADER = re.compile(r"^[ \t\"]*+(ncols\W++\d|north:.*+\s++south:|DSAA$)", re.IGNORECASE | re.MULTILINE)
RASTER_HEADER_LINE_COUNT = 12
SUMMARY_LABEL = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)


class DelimitedTable(TextTable):
    default_label_field = "classification"
    missing_axes_hint = f"; {COLUMNS_HINT}"

    def __init__(self, document: Document, dialect: Dialect, columns: Sequence[str] | None) -> None:
        records = document.records
        self.header, start, column_count = detect_layout(records, dialect)
        indices = [index for index, record in enumerate(records) if is_content(record)]
        counts = {index: int(match[1]) for index in indices if (match := POINT_COUNT.match(records[index]))}
        indices = [index for index in indices if index >= start]
        if counts and indices and min(counts) > indices[0]:  # only a file that begins with a count has counts
            counts = {}
        point_indices = [index for index in indices if index not in counts]
        first_row = dialect.parse_cells(records[point_indices[0]]) if point_indices else []

        self.names = []
        if columns is not None:
            # A separator at the end of every line adds an empty column, which the caller need not name.
            has_empty_column = len(columns) == column_count - 1 and first_row[-1:] == [""]
            name_columns(self, [*columns, ""] if has_empty_column else columns, column_count)
            if self.header and len(self.header.names) != column_count:
                self.header = None
        elif self.header and not self.header.is_numeric:
            self.names, column_count = self.header.names, len(self.header.names)
        self.units_index = point_indices.pop(0) if self.header and self._is_units_row(first_row) else None
        self.units = {} if self.units_index is None else dict(zip(self.names, first_row))
        if counts:
            check_point_count(sum(counts.values()), len(point_indices))

        super().__init__(document, dialect, point_indices, column_count)
        self._check_multiline_records(dialect, column_count)
        self._check_summary_row()
        if not self.names:
            number_columns(self, len(point_indices), column_count)
        self._check_comments(dialect, start)

    def get_dtype(self, name: str) -> np.dtype:
        return np.dtype(np.int64)

    def get_unit_text(self, name: str) -> str:
        return super().get_unit_text(name) or self.units.get(name, "")

    def add_column_to_header(self, records: list[str], name: str) -> None:
        if self.header:
            index, dialect, names, is_numeric = self.header
            cell = str(len(names) - (not names[0])) if is_numeric else name
            records[index] = dialect.append_cell(
                records[index], f'"{cell}"' if records[index].rstrip().endswith('"') else cell
            )
        if self.units_index is not None:
            records[self.units_index] = self.dialect.append_cell(
                records[self.units_index], "" if self.dialect.separator else "-"
            )

    def _is_units_row(self, cells: Sequence[str]) -> bool:
        """Whether the coordinates are words, and not numbers, spreadsheet errors or all missing."""
        axes = find_axes(self.names)
        coordinates = [cell for name, cell in zip(self.names, cells) if name in axes]
        return not (all(map(is_missing, coordinates)) or re.search(r"[\d#]|inf", "".join(coordinates), re.IGNORECASE))

    def _check_multiline_records(self, dialect: Dialect, column_count: int) -> None:
        """Two stray quotes, such as ditto marks, would turn the points between them into one cell."""
        unquoted = dialect._replace(has_quotes=False)
        for index, record in enumerate(self.document.records):
            if "\n" in (content := record.rstrip()) or "\r" in content:
                rows = [unquoted.parse_cells(line) for line in LINE_END.split(content.replace('"', ""))]
                point_count = sum(len(cells) >= column_count and count_numbers(cells) >= 3 for cells in rows)
                if point_count > (index >= self.point_indices[0]):
                    raise ValueError(
                        f"line {self.document.get_line_number(index)} opens a quoted cell that contains other points; "
                        "close or remove the quote"
                    )

    def _check_summary_row(self) -> None:
        *previous, last = map(self.dialect.parse_cells, self.points[-2:])
        for cell in last:
            if previous and SUMMARY_LABEL.fullmatch(cell) and cell not in previous[0]:
                line_number = self.document.get_line_number(self.point_indices[-1])
                raise ValueError(f"line {line_number} may be a row of totals or a point; delete it, or rename {cell!r}")

    def _check_comments(self, dialect: Dialect, start: int) -> None:
        """A first column of names may hold one such as #12, whose point must not be skipped as a comment."""
        if self.is_numbered or self.names[0] in find_axes(self.names):
            return
        for index, record in enumerate(self.document.records[start:], start):
            if COMMENT.match(record):
                cells = dialect.parse_cells(record)
                if len(cells) == len(self.names) and count_numbers(cells) >= 3:
                    raise ValueError(
                        f"line {self.document.get_line_number(index)} may be a comment or a point; "
                        f"delete it, or its comment mark: {record[:80]!r}"
                    )


def read_table(path: Path, columns: Sequence[str] | None) -> Table:
    lines, encoding = read_document(path)
    if RASTER_HEADER.search("\n".join(line.strip() for line in lines[:RASTER_HEADER_LINE_COUNT])):
        raise ValueError(
            "it is a raster grid, not a list of points; convert it, as with: gdal_translate -of XYZ grid.asc points.xyz"
        )
    try:
        dialect = detect_dialect(lines)
        table = DelimitedTable(Document(list(dialect.join_records(lines, COMMENT.match)), encoding), dialect, columns)
    except csv.Error as error:
        raise ValueError(f"it is not delimited text: {error}") from error
    if table.is_numbered and path.suffix.lower() == ".pts":
        table.aliases = infer_pts_aliases(table)
    return table
