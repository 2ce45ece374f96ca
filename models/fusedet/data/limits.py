"""Bounds on input, well above any real set's, so that a broken file is refused before it fills memory."""

MAX_SIDE = 16_384
MAX_PIXELS = 64_000_000
MAX_BOXES = 10_000
MAX_CLASSES = 10_000
MAX_LABEL_BYTES = 16 * 2**20
MAX_YAML_BYTES = 2**20
MAX_YAML_DEPTH = 32


def check_image_size(path: object, width: int, height: int) -> None:
    if min(width, height) < 1 or max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise ValueError(
            f"{path}: {width}x{height} is outside the limits of 1 to {MAX_SIDE:,} pixels a side "
            f"and {MAX_PIXELS:,} in all"
        )


def check_box_count(path: object, count: int) -> None:
    if count > MAX_BOXES:
        raise ValueError(f"{path}: {count:,} boxes in one image is past the limit of {MAX_BOXES:,}")
