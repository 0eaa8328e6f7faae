"""Numbers in text cells: decimal marks, thousands separators and missing values."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

MISSING_VALUES = {"", "na", "n/a", "#n/a", "null", "none", "nan", "-nan", "-nan(ind)", "1.#qnan", "-1.#qnan", "-1.#ind"}
BOOLEANS = {"false": 0.0, "true": 1.0}
OTHER_MARK = {".": ",", ",": "."}
# By decimal mark.
PLAIN = {
    mark: re.compile(rf"[-+]?(\d++([{mark}]\d++)?|[{mark}]\d++|\d++\.)(e[-+]?\d++)?", re.IGNORECASE) for mark in ".,"
}
GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d?\d?([{other} '’])\d{{3}}(\1\d{{3}})*+([{mark}]\d++)?")
    for mark, other in OTHER_MARK.items()
}


def _normalize_cell(cell: str) -> str:
    """Map full-width digits, no-break spaces and the typographic minus sign to ASCII."""
    return unicodedata.normalize("NFKC", cell).replace("−", "-").strip().lower()


def _get_possible_marks(text: str) -> str:
    return "".join(mark for mark in ".," if PLAIN[mark].fullmatch(text) or GROUPED[mark].fullmatch(text))


def is_number(cell: str) -> bool:
    text = _normalize_cell(cell)
    return bool(_get_possible_marks(text)) or text.lstrip("+-") in ("nan", "inf")


def is_missing(cell: str) -> bool:
    return _normalize_cell(cell) in MISSING_VALUES


class NumberFormat(NamedTuple):
    """`has_grouping` means that the file has thousands separators, so that `1,234` is 1234 even with `1.5`."""

    decimal_mark: str = "."
    has_grouping: bool = False

    def parse_number(self, cell: str) -> float:
        other_mark = OTHER_MARK[self.decimal_mark]
        if other_mark not in cell:
            try:
                return float(cell.replace(",", "."))
            except ValueError:
                pass
        text = _normalize_cell(cell)
        if text in MISSING_VALUES or text in BOOLEANS:
            return BOOLEANS.get(text, math.nan)
        if match := GROUPED[self.decimal_mark].fullmatch(text):
            if PLAIN[other_mark].fullmatch(text) and not self.has_grouping:
                raise ValueError(
                    f"is ambiguous: {other_mark!r} may be a decimal mark or a thousands separator; "
                    "save the file with one decimal mark and no thousands separators"
                )
            text = text.replace(match[1], "")
        if not PLAIN[self.decimal_mark].fullmatch(text):
            raise ValueError(f"is not a number such as 1234{self.decimal_mark}5")
        return float(text.replace(",", "."))


def detect_number_format(cells: Iterable[str]) -> NumberFormat:
    """Choose the mark that is a valid decimal mark in the most cells. Cells that allow only one break a tie."""
    numbers = [(text, marks) for text in map(_normalize_cell, cells) if (marks := _get_possible_marks(text))]

    def score_mark(mark: str) -> tuple[int, int]:
        uses = [marks for text, marks in numbers if mark in text and mark in marks]
        return len(uses), uses.count(mark)

    decimal_mark = max(".,", key=score_mark)
    has_grouping = any(marks == decimal_mark and OTHER_MARK[decimal_mark] in text for text, marks in numbers)
    return NumberFormat(decimal_mark, has_grouping)
