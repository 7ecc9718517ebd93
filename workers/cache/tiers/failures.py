"""Tells the operator that a tier is failing, without a line for every failure."""

import logging
from time import monotonic

logger = logging.getLogger(__name__)

QUIET_S = 600.0


class FailureLog:
    """Logs a kind of failure once, and again only if it returns after `QUIET_S` without it."""

    def __init__(self) -> None:
        self._last_seen_s: dict[object, float] = {}

    def report(self, what: str, cause: BaseException | str) -> None:
        """Log a failure, unless its kind was seen lately.

        The kind is `what`, with the cause's type and errno. Each kind is remembered for good, so
        `what` must be one of a few fixed sentences.
        """
        kind = what, type(cause), getattr(cause, "errno", None)
        now_s = monotonic()
        is_new = now_s - self._last_seen_s.get(kind, -float("inf")) > QUIET_S
        self._last_seen_s[kind] = now_s
        if is_new:
            reason = str(cause) or repr(cause)
            logger.warning("%s: %s. Requests compute the blocks that they miss.", what, reason)
