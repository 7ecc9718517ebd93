"""Reads an image's header, at a bounded cost.

A router counts an image's tokens from its size, and a worker must find the same size, so both use
this module.
"""

import struct
from io import BytesIO
from typing import NamedTuple

from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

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
_SWAPS_EDGES = {_TO_UPRIGHT[orientation] for orientation in (5, 6, 7, 8)}

_MAX_FIELDS = 2048  # in a header: a JPEG's segment has two, and a PNG's chunk has three
_MAX_LOOSE_BYTES = 2**17  # a JPEG's markers, and any padding between its segments
_MAX_JPEG_SCANS = 1000  # each is a pass over the whole image; encoders write about ten
_LONGEST_JPEG_FRAME_HEADER = 18  # bytes, which is enough for four components

PngImagePlugin.MAX_TEXT_MEMORY = 2**23  # Pillow's default lets a file of 70 KB take 256 MiB


class TooComplex(Exception):
    """The file would cost far more to read than any real image of its size."""


class Header(NamedTuple):
    """What a router needs to know of an image."""

    width: int  # after the EXIF orientation is applied
    height: int
    decoding_bytes: int  # the memory that a worker needs for the image at its full size


def read_header(data: bytes) -> Header:
    """Reads the header and decodes no pixel. A damaged file may raise any exception."""
    image, to_upright = open_image(data)
    width, height = image.size[::-1] if to_upright in _SWAPS_EDGES else image.size
    return Header(width, height, int(width * height * _bytes_per_pixel(image)))


def open_image(data: bytes) -> tuple[Image.Image, Image.Transpose | None]:
    """Returns the image, not yet decoded, and the transposition that turns it upright."""
    file = _GuardedFile(data)
    image = Image.open(file, formats=FORMATS)
    file.in_header = False
    is_jpeg = isinstance(image, JpegImagePlugin.JpegImageFile)
    if is_jpeg and data.count(b"\xff\xda") > _MAX_JPEG_SCANS:
        raise TooComplex(f"it has over {_MAX_JPEG_SCANS} scans")
    try:
        # Not `image.getexif()`: a PNG's would decode it, to look for EXIF data after the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, OSError, struct.error):
        orientation = 1
    return image, _TO_UPRIGHT.get(orientation)


def _bytes_per_pixel(image: Image.Image) -> float:
    """Returns the peak memory for each pixel while a worker decodes the image.

    Pillow stores a pixel in up to 4 bytes, and a worker adds up to 2 while it resizes.
    """
    if image.format == "WEBP":
        return 18  # libwebp keeps two canvases, and Pillow a copy of one
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        # For a file of several scans, libjpeg holds 2 bytes for each sample until it is done.
        samples = [across * down for _, across, down, _ in image.layer]
        return 4 + 2 * sum(samples) / max(samples)
    return 6


class _GuardedFile(BytesIO):
    """A file that counts Pillow's reads of the header, and raises `TooComplex` after too many.

    Pillow keeps objects for each part of a header, and a small file can have millions of parts.
    """

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.in_header = True
        self._data = data
        self._fields = 0  # reads of several bytes
        self._loose_bytes = 0  # reads of one byte

    def read(self, size: int | None = -1, /) -> bytes:
        if self.in_header:
            self._count(size or 0)
        return super().read(size)

    def _count(self, size: int) -> None:
        if size == 1:
            self._loose_bytes += 1
        else:
            self._fields += 1
        if self._fields > _MAX_FIELDS or self._loose_bytes > _MAX_LOOSE_BYTES:
            raise TooComplex("its header has too many parts")
        if size > _LONGEST_JPEG_FRAME_HEADER and self._is_at_jpeg_frame_header():
            raise TooComplex("its header lists too many colour components")

    def _is_at_jpeg_frame_header(self) -> bool:
        """Whether the next read is a frame header, whose two-byte marker and length precede it."""
        marker = int.from_bytes(self._data[self.tell() - 4 : self.tell() - 2], "big")
        return JpegImagePlugin.SOF in JpegImagePlugin.MARKER.get(marker, ())
