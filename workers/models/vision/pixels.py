"""Decodes and resizes an image with only one full-size copy of it in memory."""

import numpy as np
from PIL import Image, PngImagePlugin
from transformers.image_transforms import convert_to_rgb

from ...common.images import open_image

_STRIP_PIXELS = 2**18


def resized_rgb(data: bytes, size: tuple[int, int], resample: int) -> Image.Image:
    """Return the image upright, over white, and at `size`. An animation gives its first frame.

    The pixels equal those of transformers' processors, which make several copies at full size. Here
    the colours are converted in strips, and resized one channel at a time.
    """
    image, to_upright = open_image(data)
    if isinstance(image, PngImagePlugin.PngImageFile):
        # Nothing after the pixels is used, and it could hold gigabytes of compressed metadata.
        image.load_end = lambda: None  # type: ignore[method-assign]
    channels = []
    for index in range(3):
        channel = _rgb_channel(image, index)
        if to_upright is not None:
            channel = channel.transpose(to_upright)
        channels.append(channel.resize(size, resample))
        del channel  # before the next one is allocated
    return Image.merge("RGB", channels)


def _rgb_channel(image: Image.Image, index: int) -> Image.Image:
    image.load()
    channel = Image.new("L", image.size)
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        if strip.mode == "I;16B":
            strip = Image.fromarray(np.asarray(strip).astype(np.uint16))
        if strip.mode == "I;16":  # converting would clip it to white
            strip = strip.point(lambda value: value / 257 + 0.5).convert("L")
        colours = np.asarray(convert_to_rgb(strip, return_numpy=True))
        channel.paste(Image.fromarray(colours[..., index]), (0, top))
    return channel
