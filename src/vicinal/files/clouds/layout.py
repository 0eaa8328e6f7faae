"""Finding the separator, the header and the points of delimited text, among titles and comments."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from vicinal.files.clouds.dialect import Dialect
from vicinal.files.clouds.names import find_axes
from vicinal.files.clouds.numerals import is_missing, is_number
from vicinal.files.clouds.units import parse_unit

DIALECTS = [Dialect(separator) for separator in ("\t", ";", "|", ",", None)]
SAMPLE_SIZE = 1000
MAX_METADATA_ROWS = 20
SPREADSHEET_ERROR = r"N/A|[A-Z/0]++[!?]"
COMMENT = re.compile(rf'[\s"]*+(#(?!{SPREADSHEET_ERROR})|//|%|```)++ *+(\w++: +)?')
EMPTY = re.compile(r'[\s,;|"\x1a]*+$')  # DOS programs end a file with \x1a
POINT_COUNT = re.compile(r"\s*+([0-9]{1,30})\s*+$")


class Header(NamedTuple):
    """A header inside a comment may have another dialect than the points."""

    record_index: int
    dialect: Dialect
    names: list[str]
    is_numeric: bool = False


class Layout(NamedTuple):
    """`start` is the index of the first record that is neither a title nor the header."""

    header: Header | None
    start: int
    column_count: int


def is_content(record: str) -> bool:
    return not (EMPTY.match(record) or COMMENT.match(record))


def count_numbers(cells: Sequence[str]) -> int:
    """Count up to three, which is enough for a point."""
    return len(list(islice(filter(is_number, cells), 3)))


def detect_dialect(lines: Sequence[str]) -> Dialect:
    """Choose the separator that gives the most rows of equal length with three numbers."""

    def score_dialect(dialect: Dialect) -> tuple[int, bool]:
        rows = []
        with suppress(ValueError, csv.Error):  # quotes may pair up only under another separator
            for record in islice(filter(is_content, dialect.join_records(lines, COMMENT.match)), SAMPLE_SIZE):
                if count_numbers(cells := dialect.parse_cells(record)) >= 3:
                    rows.append(cells)
        has_unsplit_numbers = any(_is_number_list(cell, dialect) for row in rows[:MAX_METADATA_ROWS] for cell in row)
        return max(Counter(map(len, rows)).values(), default=0), not has_unsplit_numbers

    return max(DIALECTS, key=score_dialect)


def detect_layout(records: Sequence[str], dialect: Dialect) -> Layout:
    content_indices = islice((index for index, record in enumerate(records) if is_content(record)), SAMPLE_SIZE)
    rows = {index: dialect.parse_cells(records[index]) for index in content_indices}
    points = {index: cells for index, cells in rows.items() if count_numbers(cells) >= 3}
    if not points:
        raise ValueError("it has no points: no line holds x, y and z as numbers between tabs, spaces or one of , ; |")
    [(column_count, _)] = Counter(map(len, points.values())).most_common(1)
    first_point = next(index for index, cells in points.items() if len(cells) == column_count)
    # Metadata such as "Origin,1,2,3" resembles a point, so a header may follow, though not after a row of numbers.
    following = []
    for index in islice((index for index in rows if index >= first_point), MAX_METADATA_ROWS):
        if index not in points:
            following.append(index)
        elif all(is_number(cell) or is_missing(cell) for cell in rows[index]):
            break
    header = (
        _find_header_with_axes(records, [*range(first_point)[::-1][:SAMPLE_SIZE], *following], dialect, column_count)
        or _find_other_header({index: rows[index] for index in rows if index < first_point}, dialect, column_count)
        or _find_numeric_header(points, dialect)
    )
    if header:
        return Layout(header, header.record_index + 1, column_count)
    start = next(index for index, cells in rows.items() if _is_point(cells, points[first_point]))
    return Layout(None, start, column_count)


def _is_number_list(cell: str, dialect: Dialect) -> bool:
    """`1 234` is one number between tabs or semicolons, but between commas it is the middle of `0,1 234,5`."""
    parts = cell.split()
    return len(parts) > 1 and all(map(is_number, parts)) and (dialect.separator == "," or not is_number(cell))


def _is_point(cells: Sequence[str], complete_point: Sequence[str]) -> bool:
    """Whether a leading row is a point, even an incomplete one, and not a title."""
    if len(cells) == len(complete_point) and count_numbers(cells) >= 2:
        return True
    if count_numbers(cells) >= 3:
        return not (cells[0].rstrip(":").isalpha() and is_number(complete_point[0]))
    return len(cells) > 1 and all(is_number(cell) or is_missing(cell) for cell in cells[:3])


def _parse_names(record: str, dialect: Dialect) -> list[str]:
    record = re.sub(r"[\r\n]", " ", record)
    if (mark := COMMENT.match(record)) and '"' not in mark[0]:
        record = record[mark.end() :]
    if dialect.separator is None:  # "X (m)" is one name
        record = re.sub(r"(?<=\w)\s++(?=[(\[])", "", record)
    return dialect.parse_cells(record)


def _find_header_with_axes(
    records: Sequence[str], indices: Sequence[int], dialect: Dialect, column_count: int
) -> Header | None:
    candidates = [
        Header(index, candidate, names)
        for index in indices
        for candidate in (dialect, *DIALECTS)
        if find_axes(names := _parse_names(records[index], candidate))
        and (len(names) == column_count or is_content(records[index]))
    ]
    return min(candidates, key=lambda header: len(header.names) != column_count, default=None)


def _find_other_header(rows: dict[int, list[str]], dialect: Dialect, column_count: int) -> Header | None:
    """A header without x, y and z is not a title: its first three columns may hold anything."""
    for index, cells in reversed(rows.items()):
        words = [cell for cell in cells if not (is_missing(cell) or is_number(cell))]
        if len(cells) == column_count and len(words) >= 3 and sum(parse_unit(word) is not None for word in words) < 2:
            return Header(index, dialect, cells)
    return None


def _find_numeric_header(points: dict[int, list[str]], dialect: Dialect) -> Header | None:
    """pandas names the columns of an array 0, 1, 2... Above a row of integers, that row is a point."""
    (index, cells), *others = islice(points.items(), 2)
    numbers = cells if cells[0] else cells[1:]
    if numbers == list(map(str, range(len(numbers)))) and others and re.search("[.,]", "".join(others[0][1])):
        return Header(index, dialect, cells, is_numeric=True)
    return None
