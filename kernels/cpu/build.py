"""Compiles the C++ sources into a shared library, once for each source, compiler and CPU."""

import ctypes
import fcntl
import hashlib
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "csrc"
_QUANTISED = "quantised"  # the folder in SOURCES that is a library of its own
# Left to itself, the compiler would fuse a multiply and an add in one copy of a loop and not in
# another, and a row's bits would then depend on its batch.
_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
_FLAGS += ["-fvisibility=hidden", "-fPIC", "-pthread"]


class BuildError(RuntimeError):
    """The kernels cannot be compiled or loaded on this machine."""


def load_library(
    weight_type: str, round_inputs: bool = False, cache_type: str = "Float16"
) -> ctypes.CDLL:
    """Return the main library, compiled for these types of weights and KV cache.

    The types name number formats in `core/simd.h` and `attention/cache.h`. `matmul/matrix.h`
    explains `round_inputs`.
    """
    macros = [f"-DWEIGHT={weight_type}", f"-DCACHED={cache_type}"]
    if round_inputs:
        macros.append("-DROUND_INPUTS")
    units = [path for path in SOURCES.rglob("*.cpp") if path.parent != SOURCES / _QUANTISED]
    return _library(units, compiler(), macros)


@cache
def load_quantised_library(*command: str) -> ctypes.CDLL:
    """Return the library of quantised matmuls, which only a quantised model needs.

    `command` must be the main library's compiler, since its vector width decides the layout.
    """
    return _library((SOURCES / _QUANTISED).glob("*.cpp"), command, ["-DWEIGHT=float"])


def _library(units: Iterable[Path], command: Sequence[str], macros: list[str]) -> ctypes.CDLL:
    # One translation unit includes all the files, so that the intrinsics' headers are parsed once.
    names = sorted(path.relative_to(SOURCES) for path in units)
    unit = "".join(f'#include "{name}"\n' for name in names)
    command = [*command, *_FLAGS, *macros, "-x", "c++"]
    try:
        name = f"kernels-{_fingerprint(command, unit)}.so"
        if folder := _cache_folder():
            return _load(command, unit, folder / name)
        with tempfile.TemporaryDirectory() as temporary:
            return _load(command, unit, Path(temporary, name))
    except OSError as error:
        raise BuildError(f"cannot build the CPU kernels with {command[0]}: {error}") from error


def compiler() -> list[str]:
    """Return the compiler's command, which targets this CPU unless `CXX` names another."""
    found = next(filter(shutil.which, ("c++", "g++", "clang++")), "")
    command = shlex.split(os.environ.get("CXX") or found)
    if not command:
        raise BuildError("found no C++ compiler; install g++ or clang++, or name one in CXX")
    if any(word.startswith(("-march=", "-mcpu=")) for word in command):
        return command
    return [*command, "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"]


def instruction_sets() -> list[str]:
    """Return the instruction sets that the sources test for and the compiler will use here."""
    sources = "".join(path.read_text() for path in SOURCES.rglob("*.*"))
    tested = set(re.findall(r"defined\((__\w+)\)", sources)) - {"__linux__"}
    macros = _run([*compiler(), "-x", "c++", "-dM", "-E", "-"], "").split()
    return sorted(name.strip("_").lower() for name in tested.intersection(macros))


def _fingerprint(command: list[str], unit: str) -> str:
    """Return a digest of everything that decides the compiled code."""
    # The predefined macros name the compiler's version and each instruction set it will use.
    macros = sorted(_run([*command, "-dM", "-E", "-"], "").splitlines())
    sources = [path.read_text() for path in sorted(SOURCES.rglob("*.*"))]
    return hashlib.sha256(repr((command, macros, unit, sources)).encode()).hexdigest()[:24]


def build_id() -> str:
    """Return a digest of the sources, the compiler and the instruction sets that it will use."""
    return _fingerprint([*compiler(), *_FLAGS, "-x", "c++"], "")


def cache_home() -> Path:
    """Return the folder of this user's caches, which may not exist."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "prefixserve")


def _cache_folder() -> Path | None:
    """Return a writable folder for compiled libraries, or None if there is none."""
    try:
        folder = cache_home()
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # a read-only container, or a user without a home
        return None
    return folder if os.access(folder, os.W_OK) else None


def _load(command: list[str], unit: str, path: Path) -> ctypes.CDLL:
    """Load the library at `path`. If it is missing, one process compiles it while others wait."""
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            logger.info("Compiling the CPU kernels into %s", path)
            partial = path.with_suffix(".partial")
            _run([*command, "-shared", "-I", str(SOURCES), "-o", str(partial), "-"], unit)
            partial.replace(path)
    return ctypes.CDLL(str(path))


def _run(command: list[str], source: str) -> str:
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    if done.returncode:
        raise BuildError(f"`{shlex.join(command)}` failed:\n{done.stderr[-2000:]}")
    return done.stdout
