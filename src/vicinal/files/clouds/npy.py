"""NumPy's .npy: a plain [N, 3+] array, or a structured one."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from vicinal.files.clouds.columns import name_columns, number_columns
from vicinal.files.clouds.table import LabelCodes, LabelUpdate, RecordTable, Table, check_complete, get_dtype_codes
from vicinal.files.output import ArrayFile


class StructuredArrayTable(RecordTable):
    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array.ravel())
        self.shape = array.shape

    def write_copy(self, target: Path, update: LabelUpdate) -> None:
        _save_array(target, self.make_updated_records(update).reshape(self.shape))


class PlainArrayTable(Table):
    narrow_field_hint = "save the array in a wider, signed type"

    def __init__(self, array: np.ndarray, columns: Sequence[str] | None) -> None:
        if array.ndim != 2 or array.dtype.kind not in "biuf":
            raise ValueError(
                f"it holds {array.dtype} of shape {array.shape}; a cloud is [N, 3+] numbers, a row for each point"
            )
        self.array = array
        if columns is None:
            number_columns(self, *array.shape)
        else:
            name_columns(self, columns, array.shape[1])

    def read_column(self, name: str) -> np.ndarray:
        return self.array[:, self.get_column_index(name)]

    def get_label_codes(self, name: str) -> LabelCodes:
        return get_dtype_codes(self.array.dtype)

    def write_copy(self, target: Path, update: LabelUpdate) -> None:
        is_new = update.name not in self.names
        array = np.pad(self.array, [(0, 0), (0, int(is_new))])
        update.apply(array[:, -1 if is_new else self.get_column_index(update.name)])
        _save_array(target, array)


def read_table(path: Path, columns: Sequence[str] | None) -> Table:
    with path.open("rb") as file:
        try:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        except ValueError as error:
            raise ValueError(f"the header is truncated or damaged ({error})") from error
        if dtype.hasobject:
            raise ValueError("it holds pickled Python objects, which are never loaded; save an array of numbers")
        check_complete(file.tell() + math.prod(shape) * dtype.itemsize, path.stat().st_size, "bytes")
    array = np.load(path, allow_pickle=False)
    return StructuredArrayTable(array) if array.dtype.names else PlainArrayTable(array, columns)


def _save_array(target: Path, array: np.ndarray) -> None:
    with ArrayFile(target) as file:
        np.save(file, array, allow_pickle=False)
