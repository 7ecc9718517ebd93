"""Converts the images that a Python caller gives into the data URLs that the front end reads."""

import base64
from collections.abc import Mapping
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ...router.frontend.conversation import ImageUrl
from ...workers.common.protocol.errors import InvalidRequest

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


def image_urls_of(prompt: Any) -> dict[str, ImageUrl]:
    """Return the images of a prompt's `multi_modal_data`, by the names that errors give them."""
    data = prompt.get("multi_modal_data") if isinstance(prompt, Mapping) else None
    if data is None:
        return {}
    if not isinstance(data, Mapping):
        raise InvalidRequest('multi_modal_data must be a mapping, such as {"image": image}.')
    for kind, items in data.items():
        is_empty = items is None or (isinstance(items, list | tuple) and not items)
        if kind != "image" and not is_empty:
            raise InvalidRequest(
                f"multi_modal_data has {kind!r}, but this server takes only text and images."
            )
    images = data.get("image")
    if not isinstance(images, list | tuple):
        images = [] if images is None else [images]
    fields = {f"multi_modal_data.image[{index}]": image for index, image in enumerate(images)}
    return {field: ImageUrl(url=data_url(image, field)) for field, image in fields.items()}


def data_url(image: Any, field: str) -> str:
    """Return a URL for a PIL image, a uint8 array, a file's bytes or a URL. No pixel is lost."""
    if isinstance(image, str):
        return image
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim in (2, 3):
        is_channels_first = image.ndim == 3 and image.shape[2] > 4 >= image.shape[0]
        pixels = np.moveaxis(image, 0, 2) if is_channels_first else image
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if isinstance(image, Image.Image):
        upright = ImageOps.exif_transpose(image)
        if upright.mode not in _PNG_MODES:
            upright = upright.convert("RGBA")
        file = BytesIO()
        upright.save(file, "PNG", compress_level=1, icc_profile=None)
        image = file.getvalue()
    if not isinstance(image, bytes):
        raise InvalidRequest(
            f"{field} is a {type(image).__name__}; give a PIL image, a uint8 array, a file's bytes "
            "or a URL."
        )
    return f"data:image/png;base64,{base64.b64encode(image).decode()}"
