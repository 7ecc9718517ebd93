"""Reports the card and the versions that the jobs will meet. Fails if there is no card."""

import platform
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version

from .events import emit

PACKAGES = ("torch", "triton", "cupy-cuda13x", "numpy", "transformers")


def installed(name):
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def main():
    versions = {"python": platform.python_version()} | {name: installed(name) for name in PACKAGES}
    emit(versions=versions)
    if "--emulate" in sys.argv:
        emit(name="none: emulated on the CPU")
        return
    import torch

    card = torch.cuda.get_device_properties(0)
    emit(
        name=card.name,
        compute_capability=f"{card.major}.{card.minor}",
        memory_gib=round(card.total_memory / 2**30, 1),
        versions=versions | {"cuda": torch.version.cuda},
    )
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
    emit(driver=subprocess.check_output(query, text=True).strip())


if __name__ == "__main__":
    main()
