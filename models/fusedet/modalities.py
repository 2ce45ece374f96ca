"""The sensors, and where each lies among an image's channels."""

from collections.abc import Iterable

CHANNEL_NAMES = ("R", "G", "B", "thermal", "event")
CHANNELS = {"rgb": range(0, 3), "thermal": range(3, 4), "event": range(4, 5)}
MODALITIES = tuple(CHANNELS)


def channels_of(modalities: Iterable[str]) -> list[int]:
    return [channel for modality in modalities for channel in CHANNELS[modality]]


def modalities_in(channels: int) -> tuple[str, ...]:
    """The modalities of an image with this many channels. A lone channel is thermal."""
    return tuple(modality for modality, own in CHANNELS.items() if own.stop <= channels) or ("thermal",)
