"""Downloads the wheels that a bare GPU machine lacks, at the versions of constraints.txt."""

import argparse
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from gpu_kit.plan import ROOT, WHEELS

MAX_BYTES = 64 << 20
TEST_TOOLS = ("compressed-tensors", "hypothesis", "peft", "pytest", "sentence-transformers")
# Large, or tied to the machine's CUDA.
ON_THE_MACHINE = {"numpy", "pillow", "scikit-learn", "scipy", "torch"}
SERVING_ONLY = {"fastapi", "httptools", "matplotlib", "ray", "uvicorn", "uvloop"}


def needed(python):
    """Return the project's dependencies and the test tools, with their own dependencies."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    target = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    target |= {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
    found, waiting = set(), [*project["dependencies"], *TEST_TOOLS]
    while waiting:
        requirement = Requirement(waiting.pop())
        name = canonicalize_name(requirement.name)
        applies = not requirement.marker or requirement.marker.evaluate(target)
        if applies and name not in found | ON_THE_MACHINE | SERVING_ONLY:
            found.add(name)
            waiting += requires(name) or []
    return sorted(found)


def download(names, python):
    shutil.rmtree(WHEELS, ignore_errors=True)
    platforms = ["manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 36))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", f"--dest={WHEELS}"]
    command += ["--only-binary=:all:", f"--python-version={python}"]
    command += [f"--platform={platform}_x86_64" for platform in platforms]
    subprocess.run([*command, f"--constraint={ROOT / 'constraints.txt'}", *names], check=True)


def check_size(files, max_bytes=MAX_BYTES):
    """Exit with an error if the files together reach `max_bytes`."""
    sizes = {file: file.lstat().st_size for file in files if file.exists()}
    total = f"The tree and the wheels take {sum(sizes.values()) / 2**20:.1f} MiB"
    if sum(sizes.values()) >= max_bytes:
        largest = ", ".join(file.name for file in sorted(sizes, key=sizes.get, reverse=True)[:3])
        sys.exit(f"{total}, and must be under {max_bytes / 2**20:g}. The largest are {largest}")
    print(total)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the GPU machine's version of Python")
    python = parser.parse_args().python
    download(needed(python), python)
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    tree = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")[:-1]
    check_size([*(ROOT / name for name in tree), *WHEELS.iterdir()])
    print(f"Copy the tree with {WHEELS.name}, and run there: python3 tests/gpu_kit/run.py")
