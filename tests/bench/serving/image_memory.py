"""The peak memory of reading the largest image of each kind, on a router and on a worker.

python tests/bench/serving/image_memory.py

The image processor is SmolVLM's. "Whole" is transformers' processor given the whole image, and
its tiles must equal the worker's. Each figure is the growth of a new process's peak RSS, as
Linux reports it.
"""

import hashlib
import multiprocessing
import re
import sys
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from prefixserve.workers.common.images import read_header
from prefixserve.workers.models.vision.tower import pixel_values
from prefixserve.workers.models.vision.towers.idefics3 import tiles_of

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import print_table
from support.images import encoded, noise

PROCESSOR = Idefics3ImageProcessorPil(
    size={"longest_edge": 2048}, max_image_size={"longest_edge": 512}
)
TURNED = Image.Exif()
TURNED[0x0112] = 6
FULL_CHROMA = {"format": "JPEG", "progressive": True, "subsampling": 0}
KINDS = {  # the mode, the longest edge that the default limits allow, and how it is saved
    "PNG, RGBA, turned": ("RGBA", 8192, {"exif": TURNED, "compress_level": 1}),
    "PNG, palette with transparency": ("P", 8192, {"transparency": 1, "compress_level": 1}),
    "JPEG": ("RGB", 8192, {"format": "JPEG"}),
    "JPEG, progressive 4:4:4": ("RGB", 7300, FULL_CHROMA),
    "JPEG, progressive CMYK": ("CMYK", 6680, FULL_CHROMA),
    "GIF": ("P", 8192, {"format": "GIF"}),
    "TIFF, turned": ("RGB", 8100, {"format": "TIFF", "compression": "packbits", "exif": TURNED}),
    "WebP, lossless RGBA": ("RGBA", 5460, {"format": "WEBP", "lossless": True, "method": 0}),
}


def make(mode, edge, options):
    small = noise(size=(16, 16), channels=4).convert(mode)
    return encoded(small.resize((edge, edge), Image.Resampling.NEAREST), **options)


def digest(tiles):
    whole = hashlib.sha256()
    for tile in tiles:
        whole.update(np.ascontiguousarray(tile))
    return whole.digest()


def on_worker(data):
    return digest(pixel_values(PROCESSOR, tile) for tile in tiles_of(PROCESSOR, data, True))


def whole(data):
    image = Image.open(BytesIO(data))
    ImageOps.exif_transpose(image, in_place=True)
    return digest(PROCESSOR([[image]], do_pad=False)["pixel_values"][0])


def peak_mib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def measured(function, *arguments):
    before = peak_mib()
    result = function(*arguments)
    return result, peak_mib() - before


def in_new_process(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(measured, (function, *arguments))


def row(name):
    data, _ = in_new_process(make, *KINDS[name])
    header, router_mib = in_new_process(read_header, data)
    expected, whole_mib = in_new_process(whole, data)
    found, worker_mib = in_new_process(on_worker, data)
    assert found == expected, name
    megapixels = round(header.width * header.height / 1e6)
    return name, megapixels, router_mib, whole_mib, worker_mib, header.decoding_bytes >> 20


if __name__ == "__main__":
    columns = ["Router, MiB", "Whole, MiB", "Worker, MiB", "Predicted, MiB"]
    print_table(["Image", "Megapixels", *columns], map(row, sys.argv[1:] or KINDS))
