"""The picture's colours."""

import colorsys

WHITE, GREYED = "#ffffff", "#c9ccd2"
PACKAGE, NODE, HOST_BRIDGE = "#dfe3ea", "#f6f8fa", "#e9edf3"
CORE, E_CORE, MEMORY, OTHER = "#ffd98c", "#ffeec7", "#f3d9e6", "#f0ebe0"
KINDS = {"gpu": "#b9e6b4", "accelerator": "#dcedb0", "rdma": "#b7dcf7", "net": "#dcecf8"}


def _colour(hue: float, lightness: float, saturation: float) -> str:
    channels = colorsys.hls_to_rgb(hue % 1, lightness, saturation)
    return "#" + "".join(f"{round(channel * 255):02x}" for channel in channels)


def worker_colour(rank: int) -> str:
    # Steps of the golden angle keep neighbouring ranks far apart in hue. Ranks 8 apart, which
    # share a GPU on most servers, come round to a like hue, so lightness varies too.
    return _colour(0.58 + rank * 0.382, (0.79, 0.71, 0.87)[rank % 3], 0.72)


def link_colour(strength: float) -> str:
    """Darker as `strength` goes from 0 to 1."""
    return _colour(0.33, 0.97 - 0.37 * strength, 0.5)
