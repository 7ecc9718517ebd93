"""Runs llguidance on a large stack, since it recurses along a schema's references.

A chain of 2,000 references overflows an ordinary thread's stack and ends the process. llguidance
gives up at 50,000 subschemas, which need about 100 MB. The unused part takes no memory.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

Result = TypeVar("Result")

_STACK_BYTES = 2**28
_SIZE_LOCK = threading.Lock()  # the size is a setting of the whole process


def on_deep_stack(compile_grammar: Callable[[], Result]) -> Result:
    """Calls the function in a new thread with a 256 MiB stack, and waits for its result."""
    with ThreadPoolExecutor(1) as executor:
        with _SIZE_LOCK:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = executor.submit(copy_context().run, compile_grammar)
            finally:
                threading.stack_size(usual)
        return result.result()
