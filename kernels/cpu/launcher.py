"""Calls the compiled kernels. A *program* is a run of launches that one C call executes.

A launch is a function's address, the size of its arguments, and the arguments, laid out as the
function's struct: every field is an int64, a double or a pointer.
"""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

from torch import Tensor

Argument = Tensor | int | float | None


@dataclass
class _Recording:
    code: bytearray = field(default_factory=bytearray)
    earlier: list[Callable[[], object]] = field(default_factory=list)  # what runs before `code`
    arguments: list[tuple[Argument, ...]] = field(default_factory=list)  # keeps the tensors alive


class _PerThread(threading.local):
    recording: _Recording | None = None


class Launcher:
    """Owns a thread pool, and runs or records launches on it."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        library.create_pool.restype = ctypes.c_void_p
        library.run_program.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64]
        self._library = library
        self._pool = ctypes.c_void_p(library.create_pool(threads))
        self._thread = _PerThread()
        # At exit, a daemon thread may still be inside a program.
        weakref.finalize(self, library.destroy_pool, self._pool).atexit = False

    def launch(self, name: str, *arguments: Argument) -> None:
        """Run the operation `name`, or append it to the program that this thread is recording."""
        code = _encode(self._library, name, arguments)
        if recording := self._thread.recording:
            recording.code += code
            recording.arguments.append(arguments)
        else:
            self._run(code)

    def call(self, work: Callable[[], object]) -> None:
        """Run Python `work` between launches. In a recording, it splits the program in two."""
        if recording := self._thread.recording:
            recording.earlier += [partial(self._run, bytes(recording.code)), work]
            recording.code.clear()
        else:
            work()

    def record(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Record `launches` without running them, and return a function that replays them."""
        self._thread.recording = recording = _Recording()
        try:
            launches()
        finally:
            self._thread.recording = None
        code = bytes(recording.code)

        def replay(_alive: object = recording.arguments) -> None:
            for work in recording.earlier:
                work()
            self._run(code)

        return replay

    def _run(self, code: bytes) -> None:
        self._library.run_program(self._pool, code, len(code))


def _encode(library: ctypes.CDLL, name: str, arguments: tuple[Argument, ...]) -> bytes:
    address, size = _operation(library, name)
    assert size == 8 * len(arguments), f"{name} takes {size // 8} arguments"
    layout = "".join(["d" if type(argument) is float else "q" for argument in arguments])
    values = [a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments]
    return struct.pack("Qq" + layout, address, size, *values)


@cache
def _operation(library: ctypes.CDLL, name: str) -> tuple[int, int]:
    """Return the address of an operation's function, and the size of its arguments in bytes."""
    address, size = (ctypes.c_uint64 * 2).in_dll(library, f"{name}_operation")
    return address, size
