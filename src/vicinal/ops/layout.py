"""The order of an array's batch, spatial and channel axes."""

from typing import NamedTuple

Shape = tuple[int, ...]

_SPATIAL_LETTERS = {1: "W", 2: "HW", 3: "DHW"}


class Layout(NamedTuple):
    """The batch axis is optional, and a `bare` array has no channel axis either. A cloud has one spatial axis."""

    spatial_dims: int
    channels_first: bool

    def split(self, name: str, shape: Shape, *, bare: bool = False) -> tuple[int, Shape, int]:
        """The batch size, spatial shape and channel count of the argument `name`."""
        nonspatial_dims = len(shape) - self.spatial_dims
        if nonspatial_dims == 0 and bare:
            return 1, shape, 1
        if nonspatial_dims not in (1, 2):
            spatial = f"{self.spatial_dims} spatial {'axis' if self.spatial_dims == 1 else 'axes'}"
            channels = "an optional channel axis" if bare else "a channel axis"
            raise ValueError(f"{name} has shape {shape}; it needs {spatial}, {channels} and an optional batch axis")
        batch, sample = (shape[0], shape[1:]) if nonspatial_dims == 2 else (1, shape)
        return (batch, sample[1:], sample[0]) if self.channels_first else (batch, sample[:-1], sample[-1])

    def join(self, like: Shape, spatial: Shape, channels: int) -> Shape:
        """A shape with the rank and batch size of `like`."""
        if len(like) == self.spatial_dims:
            return spatial
        batch = like[: len(like) - self.spatial_dims - 1]
        return (*batch, channels, *spatial) if self.channels_first else (*batch, *spatial, channels)

    def get_channel_axis(self, rank: int) -> int:
        return rank - 1 - (self.spatial_dims if self.channels_first else 0)


def parse_layout(data_format: str | None, spatial_dims: int, *, letters: bool = True) -> Layout:
    names = {"channels_last": False, "channels_first": True}
    if letters:
        spatial = _SPATIAL_LETTERS[spatial_dims]
        names |= {f"N{spatial}C": False, f"NC{spatial}": True}
    if data_format is None:
        return Layout(spatial_dims, False)
    for name, channels_first in names.items():
        if isinstance(data_format, str) and data_format.lower() == name.lower():
            return Layout(spatial_dims, channels_first)
    raise ValueError(f"data_format is {data_format!r}; it must be one of {', '.join(map(repr, names))}")
