"""Asks llguidance whether a grammar compiles, within its request's budget of CPU time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from llguidance import LLMatcher

from ....workers.common.executors import raise_if_cancelled
from ....workers.common.llguidance_errors import without_advice


class OverBudget(Exception):
    """The request's grammar checks have used up their CPU time."""


@dataclass
class _Budget:
    seconds: float


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)


@contextmanager
def cpu_budget(seconds: float) -> Iterator[None]:
    """Makes all the checks inside the block share one budget.

    The budget counts CPU time, so a busy machine refuses no more than an idle one.
    """
    token = _budget.set(_Budget(seconds))
    try:
        yield
    finally:
        _budget.reset(token)


def problem_of(grammar: str) -> str | None:
    """Returns llguidance's error for a grammar, or None if it compiles.

    Call this through `on_deep_stack`. A check that has begun cannot be stopped.
    """
    raise_if_cancelled()
    budget = _budget.get()
    began = time.thread_time()
    if budget and budget.seconds < 0:
        raise OverBudget
    failed, problems = LLMatcher.validate_grammar_with_warnings(grammar)
    if budget:
        budget.seconds -= time.thread_time() - began
    return without_advice(problems[0])[:500] if failed else None
