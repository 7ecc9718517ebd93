"""From a chat's `image_url` parts to files within the limits. No pixel is decoded here."""

import binascii
import math
from hashlib import sha256
from typing import NamedTuple

from PIL.Image import DecompressionBombError

from ....configs.images import ImageSettings
from ....workers.common.executors import IMAGES, raise_if_cancelled
from ....workers.common.images import TooComplex, read_header
from ....workers.common.protocol.errors import InvalidRequest
from ..conversation import ImageUrl
from ..options.validation import check_count, shown
from .fetch import Fetcher

_LONGEST_EDGE = 2**16  # resizing needs memory in proportion to an edge, however thin the image
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class ImageFile(NamedTuple):
    data: bytes
    digest: bytes
    width: int
    height: int
    low_detail: bool


class ImageReader:
    def __init__(self, settings: ImageSettings) -> None:
        self._settings, self._fetcher = settings, Fetcher(settings)

    async def read(
        self, urls: dict[str, ImageUrl], fetched_bytes: int, tenant: str = ""
    ) -> list[ImageFile]:
        check_count("messages", len(urls), self._settings.max_count, "images")
        remote = {at: each.url for at, each in urls.items() if each.url[:5].lower() != "data:"}
        fetched = await self._fetcher.fetch(remote, fetched_bytes)
        return await IMAGES.run(
            tenant, lambda: [self._file(at, each, fetched.get(at)) for at, each in urls.items()]
        )

    def _file(self, field: str, source: ImageUrl, data: bytes | None) -> ImageFile:
        raise_if_cancelled()
        data = _embedded(field, source.url) if data is None else data
        check_count(field, len(data), self._settings.max_bytes, "bytes")
        most = self._settings.max_pixels
        try:
            width, height, decoding_bytes = read_header(data)
        except TooComplex as error:
            raise InvalidRequest(f"{field} is too costly to read: {error}.", field) from None
        except DecompressionBombError:
            raise InvalidRequest(
                f"{field} has far more than the {most} pixels that this server allows.", field
            ) from None
        except Exception:  # a parser fails on a damaged file in any way it likes
            raise InvalidRequest(
                f"{field} is not a PNG, JPEG or WebP image, or its header is damaged.", field
            ) from None
        check_count(field, width * height, most, "pixels")
        check_count(field, max(width, height), _LONGEST_EDGE, "pixels along one edge")
        if decoding_bytes > self._settings.max_decoding_mb * 2**20:
            raise InvalidRequest(
                f"{field} needs {math.ceil(decoding_bytes / 2**20)} MiB to decode, but this server "
                f"allows at most {self._settings.max_decoding_mb}. Send it with fewer pixels, or "
                "as a PNG.",
                field,
            )
        return ImageFile(data, sha256(data).digest(), width, height, source.detail == "low")


def _embedded(field: str, url: str) -> bytes:
    """The declared type is passed over, as clients often get it wrong. So are line breaks."""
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
