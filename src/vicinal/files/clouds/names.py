"""The names that programs give to fields."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from vicinal.files.clouds.units import UNITS_BY_SYMBOL

_AXIS_TEMPLATES = ("{}", "point_{}", "pos_{}", "position_{}", "coord_{}", "{}_coord", "{}_coordinate")
X, Y, Z = ([template.format(axis) for template in _AXIS_TEMPLATES] for axis in "xyz")
LONGITUDE, LATITUDE = ("longitude", "lon", "long", "lng"), ("latitude", "lat")
HORIZONTAL_AXES = [([*X, "easting", "east"], [*Y, "northing", "north"]), (["e"], ["n"]), (LONGITUDE, LATITUDE)]
VERTICAL_AXIS = [*Z, "elevation", "height", "elev", "altitude", "alt", "h"]
MEASUREMENTS = {
    "intensity": ("intensity",),
    "return_number": ("return_number", "return_num", "return_index"),
    "number_of_returns": ("number_of_returns", "num_returns", "return_count"),
}
CHANNELS = {
    "red": ("red", "r", "diffuse_red"),
    "green": ("green", "g", "diffuse_green"),
    "blue": ("blue", "b", "diffuse_blue"),
}
PACKED_COLOUR = ("rgb", "rgba")
LABELS = ("classification", "label", "class", "labels", "class_id", "semantic_label", "semantic")
WITHHELD = ("withheld", "withheld_flag")
# One of these marks a file as LAS or an export of it, whose `classification` holds ASPRS codes.
LAS_FIELDS = (*WITHHELD, "return_number", "number_of_returns", "point_source_id", "scan_angle_rank")

_UNIT_SUFFIX = re.compile(rf"(?:[(\[]([^()\[\]]*)[)\]]|[ _]({'|'.join(UNITS_BY_SYMBOL)}))$")


def split_unit(name: str) -> tuple[str, str]:
    """Split `X (ft)` or `x_ft` into a lower-case name and unit."""
    name = unicodedata.normalize("NFKC", name).casefold().strip(" '\"")
    match = _UNIT_SUFFIX.search(name)
    return (name[: match.start()], match[1] or match[2] or "") if match else (name, "")


@lru_cache(maxsize=1024)
def _normalize_name(name: str) -> str:
    """Remove letter case, punctuation, a unit and CloudCompare's prefix."""
    return re.sub(r"^scalar_|[\W_]", "", split_unit(name)[0])


def find_name(names: Sequence[str], *spellings: str) -> str | None:
    """Return the entry of `names` that matches the earliest of `spellings`."""
    names_by_key = {_normalize_name(name): name for name in reversed(names)}
    for spelling in spellings:
        if match := names_by_key.get(_normalize_name(spelling)):
            return spelling if spelling in names else match
    return None


def find_names(names: Sequence[str], fields: Sequence[Sequence[str]]) -> list[str]:
    """Return one name for each of `fields`, or an empty list if any is missing."""
    matches = [name for spellings in fields if (name := find_name(names, *spellings))]
    return matches if len(matches) == len(fields) else []


def find_axes(names: Sequence[str]) -> list[str]:
    """Return the names of x, y and z, or an empty list if any is missing."""
    return next(filter(None, (find_names(names, [*pair, VERTICAL_AXIS]) for pair in HORIZONTAL_AXES)), [])
