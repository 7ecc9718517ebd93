"""Reads an image's header, at a bounded cost.

A router counts an image's tokens from its size, and a worker must find the same size, so both use
this module.
"""

import struct
from io import BytesIO
from typing import NamedTuple

from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin, TiffTags

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")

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
_MAX_TIFF_FIELD_BYTES = 2**21  # in all, with the colour profile and any other metadata
_MAX_TIFF_NUMBERS = 2**16  # in one field, such as the strips' offsets; each becomes an object
_MAX_RUN_LENGTH_PIXELS = 2**22  # Pillow decodes a run-length BMP in Python, a pixel at a time
_LONGEST_JPEG_FRAME_HEADER = 18  # bytes, which is enough for four components
_UNSUPPORTED_MODES = {"I": "signed or 32-bit integers", "F": "floats", "LAB": "in CIELAB"}

PngImagePlugin.MAX_TEXT_MEMORY = 2**23  # Pillow's default lets a file of 70 KB take 256 MiB


class TooComplex(Exception):
    """The file would cost far more to read than any real image of its size."""


class UnsupportedPixels(Exception):
    """The file's pixels have no one meaning as colours."""


class Header(NamedTuple):
    """What a router needs to know of an image."""

    width: int  # after the EXIF orientation is applied
    height: int
    decoding_bytes: int  # the memory that a worker needs for the image at its full size


def read_header(data: bytes) -> Header:
    """Reads the header and decodes no pixel. A damaged file may raise any exception."""
    image, to_upright = open_image(data)
    width, height = image.size[::-1] if to_upright in _SWAPS_EDGES else image.size
    decoding_bytes = int(width * height * _bytes_per_pixel(image))
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        decoding_bytes += _tiff_buffer_bytes(image)
    return Header(width, height, decoding_bytes)


def open_image(data: bytes) -> tuple[Image.Image, Image.Transpose | None]:
    """Returns the image, not yet decoded, and the transposition that turns it upright."""
    file = _GuardedFile(data)
    if file.is_tiff:
        _check_tiff_numbers(data)
    image = Image.open(file, formats=FORMATS)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        _check_tiff(image)
        file.in_header = False
        return image, None  # Pillow turns a TIFF upright itself
    file.in_header = False
    is_run_length = image.format == "BMP" and image.tile[0].codec_name == "bmp_rle"
    if is_run_length and image.width * image.height > _MAX_RUN_LENGTH_PIXELS:
        raise TooComplex(f"it is a run-length BMP of over {_MAX_RUN_LENGTH_PIXELS} pixels")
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
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in _TO_UPRIGHT
        return 8 if is_turned else 6  # turning makes a second copy
    return 6


def _check_tiff_numbers(data: bytes) -> None:
    """Refuses a TIFF with a long list of numbers in its first directory, before Pillow reads it."""
    order = "<" if data[:2] == b"II" else ">"
    is_big = data[2] == 43  # as Pillow tells a BigTIFF
    start, count, entry = ("8xQ", "Q", "HHQ8x") if is_big else ("4xL", "H", "HHL4x")
    [offset] = struct.unpack_from(order + start, data)
    [entries] = struct.unpack_from(order + count, data, offset)
    offset += struct.calcsize(order + count)
    for index in range(min(entries, _MAX_FIELDS)):
        at = offset + index * struct.calcsize(order + entry)
        tag, kind, length = struct.unpack_from(order + entry, data, at)
        is_bytes = kind in (TiffTags.BYTE, TiffTags.ASCII, TiffTags.UNDEFINED)
        is_offsets = tag in (TiffImagePlugin.STRIPOFFSETS, TiffImagePlugin.TILEOFFSETS)
        if length > _MAX_TIFF_NUMBERS and (is_offsets or not is_bytes):
            raise TooComplex("its header has too many parts")


def _check_tiff(image: TiffImagePlugin.TiffImageFile) -> None:
    """Refuses a TIFF that has no fixed range of colours, and reads its EXIF under the guard."""
    if image.mode in _UNSUPPORTED_MODES:
        raise UnsupportedPixels(f"its pixels are {_UNSUPPORTED_MODES[image.mode]}")
    image.getexif()
    image.is_animated = True  # or decoding would also parse the EXIF's groups, which nothing uses


def _tiff_buffer_bytes(image: TiffImagePlugin.TiffImageFile) -> int:
    """Returns the memory that libtiff needs for one strip or tile, which may exceed the image."""
    if not image.use_load_libtiff:
        return 0
    tags = image.tag_v2
    height = tags[TiffImagePlugin.IMAGELENGTH]
    rows = min(tags.get(TiffImagePlugin.ROWSPERSTRIP, height), height)
    strip = tags[TiffImagePlugin.IMAGEWIDTH] * rows
    tile = tags.get(TiffImagePlugin.TILEWIDTH, 0) * tags.get(TiffImagePlugin.TILELENGTH, 0)
    # A pixel has up to 8 bytes, and a codec such as JPEG's may hold them all once more.
    return 16 * int(tile or strip)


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
        self._is_jpeg = data.startswith(b"\xff\xd8")
        self.is_tiff = data.startswith(tuple(TiffImagePlugin.PREFIXES))
        self._bytes = 0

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
        self._bytes += size
        # Pillow reads a TIFF's fields twice as it opens the file, and once more as EXIF.
        if self.is_tiff and self._bytes > 3 * _MAX_TIFF_FIELD_BYTES:
            raise TooComplex("its header is too large")
        if self._is_jpeg and size > _LONGEST_JPEG_FRAME_HEADER and self._is_at_jpeg_frame_header():
            raise TooComplex("its header lists too many colour components")

    def _is_at_jpeg_frame_header(self) -> bool:
        """Whether the next read is a frame header, whose two-byte marker and length precede it."""
        marker = int.from_bytes(self._data[self.tell() - 4 : self.tell() - 2], "big")
        return JpegImagePlugin.SOF in JpegImagePlugin.MARKER.get(marker, ())
