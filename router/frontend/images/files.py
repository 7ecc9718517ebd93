"""Turns a chat's `image_url` parts into files within the limits, without decoding any pixel."""

import binascii
import math
from hashlib import sha256
from typing import NamedTuple

from PIL.Image import DecompressionBombError

from ....configs.images import ImageSettings
from ....workers.common.executors import IMAGE_EXECUTOR, raise_if_cancelled
from ....workers.common.images import TooComplex, UnsupportedPixels, read_header
from ....workers.common.protocol.errors import InvalidRequest
from ..conversation import ImageUrl
from ..options.validation import check_count, shown
from .fetch import Fetcher

_LONGEST_EDGE = 2**16  # resizing needs memory in proportion to an edge, however thin the image
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class ImageFile(NamedTuple):
    """An image's encoded bytes, their SHA-256, and its size once it is upright."""

    data: bytes
    digest: bytes
    width: int
    height: int
    low_detail: bool


class ImageReader:
    """Fetches or base64-decodes a request's images, and validates their headers."""

    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings
        self._fetcher = Fetcher(settings)

    async def read(
        self, urls: dict[str, ImageUrl], fetched_bytes: int, tenant: str = ""
    ) -> list[ImageFile]:
        """Returns the file for each field's URL. At most `fetched_bytes` are downloaded in all."""
        check_count("messages", len(urls), self._settings.max_count, "images")
        remote = {
            field: image.url for field, image in urls.items() if image.url[:5].lower() != "data:"
        }
        fetched = await self._fetcher.fetch(remote, fetched_bytes)
        return await IMAGE_EXECUTOR.run(
            tenant,
            lambda: [self._file(field, image, fetched.get(field)) for field, image in urls.items()],
        )

    def _file(self, field: str, source: ImageUrl, data: bytes | None) -> ImageFile:
        raise_if_cancelled()
        data = _decode_data_url(field, source.url) if data is None else data
        check_count(field, len(data), self._settings.max_bytes, "bytes")
        max_pixels = self._settings.max_pixels
        try:
            width, height, decoding_bytes = read_header(data)
        except TooComplex as error:
            raise InvalidRequest(f"{field} is too costly to read: {error}.", field) from None
        except UnsupportedPixels as error:
            raise InvalidRequest(
                f"{field} cannot be read: {error}. Send it with 8 or 16 bits for each colour.",
                field,
            ) from None
        except DecompressionBombError:
            raise InvalidRequest(
                f"{field} has far more than the {max_pixels} pixels that this server allows.", field
            ) from None
        except Exception:  # Pillow can raise anything for a damaged file
            raise InvalidRequest(
                f"{field} is not a PNG, JPEG, WebP, GIF, BMP or TIFF image, or its header is "
                "damaged.",
                field,
            ) from None
        check_count(field, width * height, max_pixels, "pixels")
        check_count(field, max(width, height), _LONGEST_EDGE, "pixels along one edge")
        if decoding_bytes > self._settings.max_decoding_mb * 2**20:
            raise InvalidRequest(
                f"{field} needs {math.ceil(decoding_bytes / 2**20)} MiB to decode, but this server "
                f"allows at most {self._settings.max_decoding_mb}. Send it with fewer pixels, or "
                "as a PNG.",
                field,
            )
        return ImageFile(data, sha256(data).digest(), width, height, source.detail == "low")


def _decode_data_url(field: str, url: str) -> bytes:
    """Returns a data URL's bytes.

    Its declared type is ignored, since clients often get it wrong. So is white space in its data.
    """
    header, _, text = url.partition(",")
    if not header.strip().lower().endswith(";base64"):
        raise InvalidRequest(
            f"{field} is {shown(url)}, but a data URL should be data:image/TYPE;base64,DATA.", field
        )
    digits = text.encode().translate(_FROM_URL_SAFE, delete=b" \t\r\n=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error as error:
        raise InvalidRequest(f"{field} is not valid base64: {error}.", field) from None
