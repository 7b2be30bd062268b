"""The picture's colours."""

import colorsys

WHITE = "#ffffff"
GREYED = "#c9ccd2"
PACKAGE = "#dfe3ea"
NODE = "#f6f8fa"
HOST_BRIDGE = "#e9edf3"
CORE = "#ffd98c"
E_CORE = "#ffeec7"
MEMORY = "#f3d9e6"
KINDS = {"gpu": "#b9e6b4", "accelerator": "#dcedb0", "rdma": "#b7dcf7", "net": "#dcecf8"}
OTHER = "#f0ebe0"  # For a device of any other kind.


def _colour(hue: float, lightness: float, saturation: float) -> str:
    channels = colorsys.hls_to_rgb(hue % 1, lightness, saturation)
    return "#" + "".join(f"{round(channel * 255):02x}" for channel in channels)


def worker_colour(rank: int) -> str:
    """Return the colour that marks a rank's cores and devices."""
    # Steps of the golden angle keep neighbouring ranks far apart in hue. Ranks 8 apart, which
    # share a GPU on most servers, come round to a like hue, so lightness varies too.
    return _colour(0.58 + rank * 0.382, (0.79, 0.71, 0.87)[rank % 3], 0.72)


def link_colour(strength: float) -> str:
    """Return a green that gets darker as `strength` goes from 0 to 1."""
    return _colour(0.33, 0.97 - 0.37 * strength, 0.5)
