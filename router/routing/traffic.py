"""What a router learns of its traffic."""

from collections import Counter, deque

RECENT_REQUESTS = 256
MEMORY_REQUESTS = 32


class TrafficStats:
    def __init__(self) -> None:
        self.output_tokens = 256.0  # of an answer
        self.unreported_tokens = 0.0  # for each worker, when a request arrives
        self._recent: deque[bytes | None] = deque()
        self._matches: Counter[bytes | None] = Counter()

    def matches(self, block: bytes) -> int:
        """How many recent requests had a longest match that ended with this block."""
        return self._matches[block]

    def arrived(self, last_matched: bytes | None, unreported_tokens: float) -> None:
        self.unreported_tokens += (unreported_tokens - self.unreported_tokens) / MEMORY_REQUESTS
        self._recent.append(last_matched)
        self._matches[last_matched] += 1
        if len(self._recent) > RECENT_REQUESTS:
            oldest = self._recent.popleft()
            if others := self._matches.pop(oldest) - 1:
                self._matches[oldest] = others

    def finished(self, output_tokens: float) -> None:
        self.output_tokens += (output_tokens - self.output_tokens) / MEMORY_REQUESTS
