"""Finds the optional kernel libraries, which the tuner tries where they are installed.

A library is imported only inside the tuner's trial, so a broken one is dropped and named like any
other way that fails.
"""

from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

_DISTRIBUTIONS = {
    "FlashAttention 3": "flash_attn_3",
    "FlashAttention 2": "flash_attn",
    "FlashInfer": "flashinfer-python",
    "flash-linear-attention": "fla-core",
}


@cache
def installed_libraries() -> dict[str, str]:
    """Return the version of each library that is installed, by its name."""
    versions = {}
    for name, distribution in _DISTRIBUTIONS.items():
        with suppress(PackageNotFoundError):
            versions[name] = version(distribution)
    return versions
