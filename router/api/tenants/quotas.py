"""One tenant's rate limits and usage, and the accounting of each of its requests."""

from collections import Counter, defaultdict
from collections.abc import Callable
from math import ceil
from time import monotonic
from typing import NamedTuple

from ....configs.tenants import TenantLimits
from ....workers.common.protocol.errors import Overloaded
from ....workers.common.protocol.outputs import Output
from ....workers.common.protocol.requests import Request

LIMITS = ("max_concurrent_requests", "requests_per_minute", "tokens_per_minute")
HEADERS = tuple(
    f"x-ratelimit-{figure}-{unit}"
    for unit in ("requests", "tokens")
    for figure in ("limit", "remaining", "reset")
)


class Bucket:
    """A token bucket that holds a minute's allowance, refills evenly and can be overdrawn."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.limit: int | None = None
        self._clock = clock
        self._used = 0.0
        self._updated_s = clock()

    def take(self, amount: float) -> None:
        """Take `amount` from the bucket. A negative amount is a refund."""
        if self.limit:
            now = self._clock()
            refilled = (now - self._updated_s) * self.limit / 60
            still_used = max(0.0, self._used - refilled)
            self._used = max(0.0, still_used + amount)
            self._updated_s = now

    def wait_s(self, amount: int) -> float:
        """Return the seconds until `amount` is available.

        An amount above the whole allowance waits for a full bucket.
        """
        if not self.limit:
            return 0.0
        self.take(0)
        return max(0.0, self._used + min(amount, self.limit) - self.limit) * 60 / self.limit

    def figures(self) -> tuple[str, ...]:
        """Return the header values: the limit, what remains, and the time until it is full."""
        if not self.limit:
            return ("",) * 3
        reset = _duration(self.wait_s(self.limit))
        return str(self.limit), str(max(0, int(self.limit - self._used))), reset


class UsageTotals(NamedTuple):
    """One tenant's usage at one router, as it is reported to the other routers."""

    requests: int = 0  # since the router started
    tokens: int = 0  # since the router started
    running: int = 0


class Quota:
    """One tenant's limits and counters at one router."""

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self.requests = Bucket(clock)
        self.tokens = Bucket(clock)
        self.max_running: int | None = None
        self.running = 0
        self.running_elsewhere = 0  # at the other routers
        self.admitted = 0
        self.charged_tokens = 0
        # The rest are only for the metrics.
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.generation_tokens = 0
        self.statuses = Counter(dict.fromkeys((200, 429), 0))
        self.limited = Counter(dict.fromkeys(LIMITS, 0))
        self.by_model: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def set_limits(self, limits: TenantLimits) -> None:
        self.max_running = limits.max_concurrent_requests
        self.requests.limit = limits.requests_per_minute
        self.tokens.limit = limits.tokens_per_minute

    def charge(self, tokens: int) -> None:
        self.charged_tokens += tokens
        self.tokens.take(tokens)

    def totals(self) -> UsageTotals:
        return UsageTotals(self.admitted, self.charged_tokens, self.running)


class RequestUsage:
    """Charges one request to its tenant. Call `admit`, then count its tokens, then `close`."""

    def __init__(self, quota: Quota) -> None:
        self._quota = quota
        self._admitted = False
        self._closed = False
        self._reserved = 0  # prompt tokens that are charged, and not yet computed
        self._retry_s = 0.0
        self._of_model: Counter[str] = Counter()  # counts for nothing until `use` is called

    def use(self, model: str) -> None:
        """Count the request, and its tokens from now on, under a model's or an adapter's name."""
        if self._of_model is not self._quota.by_model[model]:
            self._of_model = self._quota.by_model[model]
            self._of_model["requests"] += 1

    def admit(self) -> None:
        """Count the request as running, or raise a 429 if its tenant is at a limit."""
        quota = self._quota
        if quota.max_running and quota.running + quota.running_elsewhere >= quota.max_running:
            self._refuse("max_concurrent_requests", quota.max_running, 1)
        if wait_s := quota.requests.wait_s(1):
            self._refuse("requests_per_minute", quota.requests.limit, wait_s)
        self.reserve(0)
        quota.requests.take(1)
        quota.admitted += 1
        quota.running += 1
        self._admitted = True

    def reserve(self, prompt_tokens: int) -> None:
        """Charge prompt tokens before they are computed, so that a burst cannot overdraw."""
        if wait_s := self._quota.tokens.wait_s(max(1, prompt_tokens)):
            self._refuse("tokens_per_minute", self._quota.tokens.limit, wait_s)
        self._reserved += prompt_tokens
        self._quota.charge(prompt_tokens)

    def count_prompt(self, tokens: int) -> None:
        """Record computed prompt tokens, and charge those that were not reserved."""
        reserved = min(tokens, self._reserved)
        self._reserved -= reserved
        self._quota.charge(tokens - reserved)
        self._quota.prompt_tokens += tokens
        self._of_model["prompt_tokens"] += tokens

    def count(self, request: Request, output: Output) -> None:
        """Record and charge the tokens of one output from a worker."""
        if output.prefill:
            self.count_prompt(len(request.prompt))
            self._quota.cached_tokens += output.prefill.cached_tokens
            self._of_model["cached_tokens"] += output.prefill.cached_tokens
        tokens = sum([len(delta.token_ids) for delta in output.deltas])
        self._quota.generation_tokens += tokens
        self._of_model["generation_tokens"] += tokens
        self._quota.charge(tokens)

    def close(self, status: int) -> None:
        """Record the request's end. A second call does nothing.

        After a 429 or a server error, prompt tokens that were charged but not computed are
        refunded.
        """
        if self._closed:
            return
        self._closed = True
        self._quota.statuses[status] += 1
        if self._admitted:
            self._quota.running -= 1
        if status == 429 or status >= 500:
            self._quota.charge(-self._reserved)

    def headers(self) -> dict[str, str]:
        """Return the rate-limit headers, with Retry-After if a limit refused the request."""
        figures = self._quota.requests.figures() + self._quota.tokens.figures()
        headers = {name: figure for name, figure in zip(HEADERS, figures, strict=True) if figure}
        if self._retry_s:
            headers["retry-after"] = str(ceil(self._retry_s))
            headers["retry-after-ms"] = str(ceil(1000 * self._retry_s))
        return headers

    def _refuse(self, name: str, limit: int | None, wait_s: float) -> None:
        self._quota.limited[name] += 1
        self._retry_s = wait_s
        raise Overloaded(
            f"Rate limit reached: this key's tenant has {name} {limit}. "
            f"Please try again in {ceil(1000 * wait_s) / 1000:g}s."
        )


def _duration(seconds: float) -> str:
    """Format a duration as OpenAI does: 0s, 20ms, 1.5s, 6m0s."""
    minutes, ms = divmod(ceil(1000 * seconds), 60_000)
    if minutes:
        return f"{minutes}m{ms / 1000:g}s"
    return f"{ms}ms" if 0 < ms < 1000 else f"{ms / 1000:g}s"
