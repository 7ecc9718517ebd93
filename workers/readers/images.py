"""Reading an image. A router sizes it from its header, and a worker must find the same size."""

import struct
from io import BytesIO

from PIL import ExifTags, Image

FORMATS = ("PNG", "JPEG", "WEBP")

_TO_UPRIGHT = {  # by EXIF orientation; from 5 on, width and height change places
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def upright_size(data: bytes) -> tuple[int, int]:
    """Width and height, without decoding a pixel. Like `decode`, it may raise any exception."""
    image, orientation = _open(data)
    return (image.height, image.width) if orientation >= 5 else image.size


def decode(data: bytes) -> Image.Image:
    """Upright, with 8 bits a channel. Of an animation, the first frame."""
    image, orientation = _open(data)
    image.load()
    if image.mode == "I;16":  # converting would clip it to white
        image = image.point(lambda value: value / 257 + 0.5).convert("L")
    return image.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else image


def _open(data: bytes) -> tuple[Image.Image, int]:
    image = Image.open(BytesIO(data), formats=FORMATS)
    try:
        # Not `image.getexif()`: a PNG's would decode it, to look for EXIF data after the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, OSError, struct.error):
        orientation = 1
    return image, int(orientation) if orientation in _TO_UPRIGHT else 1
