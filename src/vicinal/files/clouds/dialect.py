"""Splitting text into records and cells with the csv module, and editing one cell in place."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple


class Dialect(NamedTuple):
    """A `separator` of None means any run of whitespace."""

    separator: str | None = None
    has_quotes: bool = True

    def parse_records(self, records: Iterable[str]) -> Iterator[list[str]]:
        if self.separator is None:
            if not self.has_quotes:
                return map(str.split, records)
            records = (" ".join(record.split()) for record in records)
        quotechar = '"' if self.has_quotes else None
        return csv.reader(records, delimiter=self.separator or " ", quotechar=quotechar, skipinitialspace=True)

    def parse_cells(self, record: str) -> list[str]:
        return [cell.strip() for cell in next(self.parse_records([record]))]

    def join_records(self, lines: Sequence[str], is_comment: Callable[[str], object]) -> Iterator[str]:
        """Yield `lines`, with those that a quoted cell spans joined into one record."""
        start = end = 0

        def iterate_lines() -> Iterator[str]:
            nonlocal end
            while end < len(lines):
                end += 1
                yield lines[end - 1]
            raise csv.Error("the file ends inside it")

        reader = self.parse_records(iterate_lines())
        while (start := end) < len(lines):
            if '"' in lines[start] and not is_comment(lines[start]):
                try:
                    next(reader)
                except csv.Error as error:
                    raise ValueError(f"line {start + 1} opens a quote that is not closed ({error})") from error
            else:
                end += 1
            yield "".join(lines[start:end])

    def replace_cell(self, record: str, index: int, text: str) -> str:
        """Keep every other character, including the cell's padding and quotes."""
        separator = _compile_separator(self.separator)
        parts = separator.split(record)  # cells at the even indices, separators at the odd
        start = 2 * (index + (self.separator is None and not parts[0]))
        end = start + 1
        if '"' in "".join(parts[:end]):  # a quoted cell spans one more part for each separator in it
            *before, extra_part_count = (
                2 * len(separator.findall(cell)) for cell in next(self.parse_records([record]))[: index + 1]
            )
            start, end = start + sum(before), end + sum(before) + extra_part_count
        cell = "".join(parts[start:end])
        content = cell.strip()
        parts[start:end] = [cell.replace(content, f'"{text}"' if content.startswith('"') else text, 1)]
        return "".join(parts)

    def append_cell(self, record: str, text: str) -> str:
        content = record.rstrip("\r\n")
        return f"{content}{self.separator or ' '}{text}{record[len(content) :]}"


@cache
def _compile_separator(separator: str | None) -> re.Pattern[str]:
    return re.compile(f"({re.escape(separator)})" if separator else r"(\s+)")
