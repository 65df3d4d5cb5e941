"""How large a logged value may be. The same limits hold for what is read."""

from nbmonitor.records import MAX_MEDIA_BYTES

# Together these keep a PNG of noise, with transparency, within `MAX_MEDIA_BYTES`.
MAX_PIXELS = 30_000_000
MAX_SIDE = 100_000
MAX_IMAGES = 10_000
MAX_FRAMES = 20_000
MAX_VIDEO_PIXELS = 500_000_000
MAX_SAMPLES = 60_000_000
MAX_CHARACTERS = 10_000_000
MAX_CAPTION_CHARACTERS = 100_000
MAX_CELLS = 2_000_000
MAX_COLUMNS = 10_000
MAX_HISTOGRAM_BINS = 100_000


class LimitError(ValueError):
    """A value is larger than nbmonitor stores or reads."""


def check(what: str, amount: int, limit: int, unit: str, fix: str) -> None:
    """Refuse an `amount` above `limit`."""
    if amount > limit:
        raise LimitError(f"{what} has {amount:,} {unit}, and the limit is {limit:,}. {fix}")


def check_bytes(what: str, size: int) -> None:
    """Refuse what a record cannot hold."""
    check(what, size, MAX_MEDIA_BYTES, "bytes", "Log a part of it.")


def check_picture(height: int, width: int) -> None:
    """Refuse an image, a grid or a frame that is too large."""
    what, fix = f"An image {width:,} wide and {height:,} high", "Log fewer or smaller images."
    check(what, height * width, MAX_PIXELS, "pixels", fix)
    check(what, max(height, width), MAX_SIDE, "pixels on one side", fix)


def check_video(frames: int, height: int, width: int) -> None:
    """Refuse a video that is too long or too large."""
    fix = "Log fewer or smaller frames."
    check_picture(height, width)
    check("The video", frames, MAX_FRAMES, "frames", fix)
    check("The video", frames * height * width, MAX_VIDEO_PIXELS, "pixels in all", fix)
