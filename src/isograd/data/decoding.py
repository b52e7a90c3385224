"""Decode an image file to RGB, as a viewer shows it."""

import io
import struct
import warnings

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps

from isograd.data.sources import Image

MAX_FILE_BYTES = 2**28
MAX_PIXELS = 2**27
MAX_ASPECT_RATIO = 200  # the processor scales the short side up, and the long one with it

_BY_PILLOW = ("AVIF", "TGA", "ICO", "PCX", "QOI")  # OpenCV reads these without their orientation, or not at all


class UnreadableImage(Exception):
    """The message continues a sentence that starts with the image's name."""


def decode_image(content: bytes) -> Image:
    try:
        # Pillow reads only the header here, which OpenCV cannot do.
        with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
            header = PIL.Image.open(io.BytesIO(content))
        check_size(*header.size)
        if header.format in _BY_PILLOW or (header.has_transparency_data and not header.mode.startswith("I")):
            return _on_white(header)
        image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)
    except PIL.Image.DecompressionBombError as error:
        raise UnreadableImage(f"is over the limit of {MAX_PIXELS:,} pixels") from error
    except PIL.UnidentifiedImageError as error:
        raise UnreadableImage("is not an image in a known format") from error
    except (OSError, ValueError, SyntaxError, EOFError, struct.error, cv2.error) as error:
        raise UnreadableImage(f"cannot be read: {error}") from error
    if image is None:
        raise UnreadableImage(
            "has pixels of no fixed range" if header.mode in ("F", "I") else "is damaged or cut short"
        )
    return np.asarray(image, np.uint8)


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImage(f"is {width} x {height}, over the limit of {MAX_PIXELS:,} pixels")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise UnreadableImage(f"is {width} x {height}, over the aspect ratio limit of {MAX_ASPECT_RATIO}")


def _on_white(image: PIL.Image.Image) -> Image:
    """OpenCV either drops the alpha channel, showing what lies under it, or ignores the orientation."""
    upright = PIL.ImageOps.exif_transpose(image).convert("RGBA")
    page = PIL.Image.new("RGBA", upright.size, "white")
    return np.array(PIL.Image.alpha_composite(page, upright).convert("RGB"))
