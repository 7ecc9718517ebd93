"""Asks llguidance about a grammar, while its request is wanted and has time left."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from llguidance import LLMatcher

from ....workers.common.executors import raise_if_cancelled


class OverBudget(Exception):
    pass


@dataclass
class _Budget:
    seconds: float


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)


@contextmanager
def cpu_budget(seconds: float) -> Iterator[None]:
    """It counts the CPU's time, so a busy machine refuses no more than an idle one."""
    token = _budget.set(_Budget(seconds))
    try:
        yield
    finally:
        _budget.reset(token)


def problem_of(grammar: str) -> str | None:
    """Call it on a deep stack. A call that has begun cannot be stopped."""
    raise_if_cancelled()
    budget, began = _budget.get(), time.thread_time()
    if budget and budget.seconds < 0:
        raise OverBudget
    failed, problems = LLMatcher.validate_grammar_with_warnings(grammar)
    if budget:
        budget.seconds -= time.thread_time() - began
    return problems[0][:500] if failed else None
