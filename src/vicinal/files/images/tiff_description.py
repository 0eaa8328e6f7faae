"""The metadata that ImageJ, OME and tifffile store in a TIFF file's description."""

import json
import re
from typing import Any
from xml.etree import ElementTree

import tifffile


def read_description(file: tifffile.TiffFile) -> tuple[str | None, dict[str, Any]]:
    """The description's format, and the `metadata` argument with which tifffile writes it again."""
    if file.ome_metadata:
        return "ome", _parse_ome(file.ome_metadata)
    if file.imagej_metadata:
        # Entries with lower-case keys go into an ASCII tag.
        return "imagej", {
            key: _escape_unicode(value) if key.islower() and isinstance(value, str) else value
            for key, value in file.imagej_metadata.items()
            if key != "order"  # the output has ImageJ's default order
        }
    description = file.pages.first.shaped_description
    if description and description.startswith("{"):
        return "shaped", json.loads(description)
    return None, {}


def _parse_ome(xml: str) -> dict[str, Any]:
    """Attributes stay strings: `tifffile.xml2dict` would turn a channel named 007 into 7."""
    root = ElementTree.fromstring(xml)
    image, pixels = root.find("{*}Image"), root.find("{*}Image/{*}Pixels")
    if image is None or pixels is None:  # the metadata is in a companion file
        return {}
    channels = [channel.attrib for channel in pixels.findall("{*}Channel")]
    channels += [{}] * (min(int(pixels.get("SizeC", 1)), 2**16) - len(channels))
    sizes = {key: value for key, value in pixels.items() if key.startswith(("PhysicalSize", "TimeIncrement"))}
    return sizes | {"Name": image.get("Name"), "Channel": channels}


def _escape_unicode(text: str) -> str:
    """As ImageJ escapes the µ of a unit. Recent tifffile releases, which need Python 3.12, do so themselves."""
    if tifffile.imagej_description((1, 1), unit="µ").isascii():
        return text
    return re.sub(r"[^\0-\x7f]", lambda match: f"\\u{ord(match[0]):04X}", text)
