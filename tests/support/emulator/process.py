"""Builds a program's unchanged CUDA source for the host, and runs it under ASan and UBSan."""

import ctypes
import hashlib
import os
import re
import struct
import subprocess
import tempfile
import weakref
from functools import cache
from pathlib import Path

import numpy as np

_HERE = Path(__file__).parent
_BUILDS = _HERE.parents[2] / ".pytest_cache" / "emulator"
_SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_FLAGS = ["-std=c++17", "-O1", "-ffp-contract=off", f"-I{_HERE}"]
_KERNEL = re.compile(r"__launch_bounds__\((\d+)\) (\w+)\(")


class KernelFault(AssertionError):
    """A kernel did what would be an error, or undefined, on a GPU."""


def extent(tensor):
    """The addresses from a tensor's first byte to just past its last."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return start, start + (reach + 1) * tensor.itemsize * (tensor.numel() > 0)


class Process:
    def __init__(self, source, missing_barrier=None):
        """`missing_barrier` is the (file, line) of a __syncthreads() that is to do nothing."""
        self._bounds = {name: int(bound) for bound, name in _KERNEL.findall(source)}
        environment = {"ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=8:symbolize=0"}
        if missing_barrier:
            file, line = missing_barrier
            environment |= {"MISSING_BARRIER_FILE": file, "MISSING_BARRIER_LINE": str(line)}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self._child = subprocess.Popen(_executable(source, self._bounds), env=environment, **pipes)
        weakref.finalize(self, _end, self._child)

    def launch(self, name, grid, threads, arguments, tensors, seed):
        x, y = (*grid, 1)[:2]
        assert 0 < threads <= self._bounds[name] and threads % 32 == 0
        assert len(grid) <= 2 and 0 < x < 2**31 and 0 < y < 2**16
        regions, copied = _regions(tensors), []
        send = self._child.stdin.write
        send(_numbers(list(self._bounds).index(name), seed, x, y, threads, len(regions)))
        for start, end, storage in regions:
            path, offset = (storage.filename or "").encode(), start - storage.data_ptr()
            send(_numbers(start, end - start, len(path)))
            if path:  # a tensor too large to copy
                send(path + _numbers(offset))
            else:
                copied.append(_memory(start, end))
                send(copied[-1])
        send(_numbers(len(arguments)))
        for argument in arguments:
            assert isinstance(argument, np.generic | np.ndarray) and argument.size == 1
            send(_numbers(argument.dtype.kind in "uV", argument.nbytes) + argument.tobytes())
        self._child.stdin.flush()

        for memory in copied:
            self._child.stdout.readinto(memory)
        if not self._child.stdout.read(1):
            raise KernelFault(f"{name}: {self._child.stderr.read().decode()[:2000]}")


def _regions(tensors):
    """Only tensors that overlap share a region, so an overrun into a neighbouring view is seen."""
    regions = []
    for tensor in sorted((tensor for tensor in tensors if tensor.numel()), key=extent):
        start, end = extent(tensor)
        if regions and start < regions[-1][1]:
            regions[-1][1] = max(end, regions[-1][1])
        else:
            regions.append([start, end, tensor.untyped_storage()])
    return regions


def _memory(start, end):
    return (ctypes.c_char * (end - start)).from_address(start)


def _numbers(*values):
    return struct.pack(f"{len(values)}Q", *values)


def _end(child):
    child.kill()
    child.communicate()


def _executable(source, names):
    cases = "".join(f"case {at}: return call({name}, arguments);" for at, name in enumerate(names))
    # ASan guards a template's shared array only if the template is private to this file.
    includes = "\n".join(re.findall(r"^#include .*", source, re.MULTILINE))
    body = re.sub(r"^#include .*", "", source, flags=re.MULTILINE)
    program = (
        f'#include "device.h"\n{includes}\nnamespace {{\n{body}\n}}\n'
        "void emulator::run_thread(int kernel, const Argument* arguments)"
        f"{{ switch (kernel) {{ {cases} }} }}"
    )
    scheduler = _built((_HERE / "scheduler.cpp").read_text(), "-c")
    return _built(program, *_SANITIZE, "-x", "none", scheduler)


@cache
def _built(code, *options):
    headers = [path.read_text() for path in sorted(_HERE.glob("*.h"))]
    target = _BUILDS / hashlib.sha256(repr([code, options, _FLAGS, headers]).encode()).hexdigest()
    if not target.exists():
        _BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_BUILDS) as folder:
            command = ["g++", *_FLAGS, "-x", "c++", "-", *options, "-o", f"{folder}/out"]
            result = subprocess.run(command, input=code, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
            os.replace(f"{folder}/out", target)
    return str(target)
