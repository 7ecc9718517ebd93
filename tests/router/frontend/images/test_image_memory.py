"""What an image may cost a router and a worker, and that saving memory changes no pixel."""

import asyncio
import struct
import tracemalloc
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from prefixserve.configs.images import ImageSettings
from prefixserve.router.frontend.conversation import ImageUrl
from prefixserve.router.frontend.images.files import ImageReader
from prefixserve.workers.common.protocol.errors import InvalidRequest
from prefixserve.workers.models.vision import pixels
from prefixserve.workers.models.vision.tower import pixel_values
from prefixserve.workers.models.vision.towers.idefics3 import tiles_of
from support.images import encoded, image_part, noise

PROCESSOR = Idefics3ImageProcessorPil(
    size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
)
PHOTO = noise(size=(301, 203))
PNG, JPEG = encoded(PHOTO), encoded(PHOTO, "JPEG")


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(PHOTO, exif=exif)


FILES = {
    "jpeg": JPEG,
    "cmyk": encoded(PHOTO.convert("CMYK"), "JPEG"),
    "webp": encoded(noise(size=(301, 203), channels=4), "WEBP"),
    **{f"{n} channels": encoded(noise(size=(301, 203), channels=n)) for n in (1, 2, 3, 4)},
    "one bit": encoded(PHOTO.convert("1")),
    "palette": encoded(PHOTO.quantize(4), transparency=bytes([0, 90, 255, 200])),
    "transparent colour": encoded(PHOTO, transparency=PHOTO.getpixel((9, 9))),
    **{f"orientation {n}": turned(n) for n in range(2, 9)},
    **{
        f"{w}x{h}": encoded(noise(size=(w, h))) for w, h in [(96, 96), (7, 5), (9, 4000), (4000, 9)]
    },
}


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("name", FILES)
def test_the_tower_gets_the_processors_own_pixels_bit_for_bit(monkeypatch, name, split):
    monkeypatch.setattr(pixels, "_STRIP_PIXELS", 5000)
    upright = ImageOps.exif_transpose(Image.open(BytesIO(FILES[name])))
    expected = PROCESSOR([[upright]], do_image_splitting=split, do_pad=False)["pixel_values"][0]
    found = [pixel_values(PROCESSOR, tile) for tile in tiles_of(PROCESSOR, FILES[name], split)]
    np.testing.assert_array_equal(np.stack(found), np.stack(expected), strict=True)


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16"])
def test_a_large_image_is_never_copied_whole_in_colour(monkeypatch, mode):
    data, made, new = encoded(Image.new(mode, (2000, 2000))), [], Image.Image._new

    def noted(image, core):
        made.append((core.size, core.mode))
        return new(image, core)

    monkeypatch.setattr(Image.Image, "_new", noted)
    tracemalloc.start()  # it sees numpy's arrays, but not Pillow's images
    tiles = tiles_of(PROCESSOR, data, True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert {mode for size, mode in made if size == (2000, 2000)} <= {"L"}
    assert peak < 2000 * 2000 and tiles.dtype == np.uint8


def chunk(kind, content=b""):
    check = struct.pack(">I", zlib.crc32(kind + content))
    return struct.pack(">I", len(content)) + kind + content + check


def test_metadata_after_a_pngs_pixels_is_not_inflated(monkeypatch):
    profile = chunk(b"iCCP", b"name\0\0" + zlib.compress(bytes(2**19)))
    monkeypatch.setattr(PngImagePlugin, "_safe_zlib_decompress", None)
    found = tiles_of(PROCESSOR, PNG[:-12] + profile + PNG[-12:], True)
    np.testing.assert_array_equal(found, tiles_of(PROCESSOR, PNG, True))


def read(data, **settings):
    urls = {"image": ImageUrl(**image_part(data)["image_url"])}
    return asyncio.run(ImageReader(ImageSettings(**settings)).read(urls, fetched_bytes=0))


TEXT = chunk(b"zTXt", b"key\0\0" + zlib.compress(b"x" * 2**19))
GIF = b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"  # one pixel, with no palette
COSTLY = {
    "png chunks": (PNG[:33] + chunk(b"prVt") * 5000 + PNG[33:], "too many parts"),
    "png text": (PNG[:33] + TEXT * 40 + PNG[33:], "header is damaged"),
    "jpeg segments": (JPEG[:2] + b"\xff\xe5\0\3x" * 5000 + JPEG[2:], "too many parts"),
    "jpeg padding": (JPEG[:2] + b"\xff" * 2**18 + JPEG[2:], "too many parts"),
    "jpeg components": (
        JPEG[:2] + b"\xff\xc0\x0b\xc0\x08\0\1\0\1\3" + b"\1\x11\0" * 1000 + JPEG[2:],
        "too many colour components",
    ),
    "tiff strips": (encoded(Image.new("L", (1, 70_000)), "TIFF", tiffinfo={278: 1}), "many parts"),
    "tiff fields": (encoded(PHOTO, "TIFF", icc_profile=bytes(2**23)), "header is too large"),
    "gif comments": (GIF[:13] + b"!\xfe\2ab\0" * 5000 + GIF[13:], "too many parts"),
    "jpeg scans": (JPEG[:-2] + b"\xff\xda\0\2" * 2000 + JPEG[-2:], "over 1000 scans"),
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_header_that_would_cost_far_more_than_its_size_is_refused(name):
    data, cause = COSTLY[name]
    with pytest.raises(InvalidRequest, match=cause):
        read(data)


def test_ordinary_metadata_is_no_obstacle():
    assert read(encoded(PHOTO, "JPEG", icc_profile=bytes(2**21), xmp=b"x" * 60_000))
    assert read(PNG[:33] + TEXT * 4 + chunk(b"prVt") * 300 + PNG[33:])


def test_a_format_that_needs_more_memory_for_each_pixel_is_allowed_fewer():
    image = Image.new("RGB", (512, 512))
    assert read(encoded(image), max_decoding_mb=2) and read(
        encoded(image, "JPEG"), max_decoding_mb=2
    )
    with pytest.raises(InvalidRequest, match=r"needs 5 MiB to decode, .* at most 2"):
        read(encoded(image, "WEBP"), max_decoding_mb=2)
    with pytest.raises(InvalidRequest, match="needs 3 MiB"):
        read(encoded(image, "JPEG", progressive=True, subsampling=0), max_decoding_mb=2)
    with pytest.raises(InvalidRequest, match="needs 6 MiB"):  # libtiff would hold its one strip
        read(encoded(image, "TIFF", compression="tiff_lzw", strip_size=2**30), max_decoding_mb=2)
