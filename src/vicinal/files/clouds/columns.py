"""Naming the columns of a file that has no field names: plain NPY, and text without a header."""

from collections.abc import Sequence

import numpy as np

from vicinal.files.clouds.table import Table

COLUMNS_HINT = "name every column with --columns, as in --columns id,y,x,z,label"
MAX_ATTRIBUTE_COLUMNS, MIN_ROWS_PER_COLUMN = 64, 10
MIN_MAP_COORDINATE_RATIO = 10
MAX_CLASS_COUNT = 32
COLOUR = ("red", "green", "blue")


def name_columns(table: Table, columns: Sequence[str], column_count: int) -> None:
    """Use the caller's names."""
    if len(columns) != column_count:
        raise ValueError(f"--columns has {len(columns)} names, but the file has {column_count} columns")
    table.names = [name.strip() for name in columns]


def number_columns(table: Table, row_count: int, column_count: int) -> None:
    """Number the columns from 1, and raise unless the first three can be taken for x, y and z."""
    if column_count > max(MAX_ATTRIBUTE_COLUMNS, row_count / MIN_ROWS_PER_COLUMN):
        raise ValueError(
            f"its shape is {(row_count, column_count)}, as of a raster or a transposed array, but a cloud has "
            f"a row for each point; if it is a cloud, {COLUMNS_HINT}"
        )
    table.names = [str(number) for number in range(1, column_count + 1)]
    table.is_numbered, table.default_label_field = True, str(column_count + 1)
    if column_count > 3 and _starts_with_identifier(table):
        raise ValueError(
            f"its columns have no names, and the first holds only integers, as point numbers do; {COLUMNS_HINT} "
            "(or x,y,z,... if the first is x)"
        )


def infer_pts_aliases(table: Table) -> dict[str, str]:
    """PTS stores x y z, then intensity, colour or both. A column of class codes may follow them."""
    columns = [_read_finite_values(table, name) for name in table.names[3:7]]
    is_byte = [
        len(column) > 0 and _is_integer(column) and 0 <= column.min() <= column.max() < 256 for column in columns
    ]
    has_few_values = [len(np.unique(column)) <= MAX_CLASS_COUNT for column in columns]
    starts_with_colour = is_byte[:3] == [True] * 3
    names: tuple[str, ...] = ()
    if is_byte[1:] == [True] * 3 and not (starts_with_colour and has_few_values[2:] == [False, True]):
        names = ("intensity", *COLOUR)
    elif starts_with_colour:
        names = COLOUR
    elif len(columns) in (1, 2) and not (has_few_values[0] and np.isin(columns[0], np.arange(-1, 256)).all()):
        names = ("intensity",)
    return dict(zip(names, table.names[3:]))


def _starts_with_identifier(table: Table) -> bool:
    """Whether column 1 holds integers, and two other signs suggest that the coordinates are columns 2 to 4."""
    first = _read_finite_values(table, "1")
    if not first.any() or not _is_integer(first):
        return False
    second, third, fourth = (_read_finite_values(table, name) for name in "234")
    if not (len(second) and len(third) and len(fourth)):
        return False
    is_counter = len(first) > 1 and np.median(np.diff(first)) == 1
    is_small = np.abs(first).max() * MIN_MAP_COORDINATE_RATIO < min(np.abs(second).min(), np.abs(third).min())
    return sum([is_counter, is_small, not _is_integer(second), not _is_integer(fourth)]) >= 2


def _read_finite_values(table: Table, name: str) -> np.ndarray:
    """Return no values for a column of text."""
    try:
        values = table.read_column(name)
    except ValueError:
        return np.empty(0)
    return values[np.isfinite(values)]


def _is_integer(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all())
