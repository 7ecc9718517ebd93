"""Where one model's requests wait at a router while the model has no workers for them."""

import asyncio
import time
from collections.abc import Callable

from ...workers.common.protocol.errors import RequestError


class RequestGate:
    """Counts the requests that are using a model, and holds new ones back while it is closed."""

    def __init__(self, on_waiting: Callable[[], None]) -> None:
        self.is_open = False
        self.running = 0
        self.left_at = 0.0  # when a request last left, on the monotonic clock
        self.waiting: list[asyncio.Future[bool]] = []
        self._on_waiting = on_waiting
        self._is_gone = False

    def enter_at_once(self) -> bool:
        """Count a request in if the gate is open, and return whether it is."""
        if self.is_open:
            self.running += 1
        return self.is_open

    async def enter(self) -> bool:
        """Wait to be let in. Returns False if the model has been replaced or removed instead.

        Call `leave` after each entry that succeeds.
        """
        if self.enter_at_once():
            return True
        if self._is_gone:
            return False
        turn = asyncio.get_running_loop().create_future()
        self.waiting.append(turn)
        self._on_waiting()
        try:
            return await turn
        except asyncio.CancelledError:
            if turn in self.waiting:
                self.waiting.remove(turn)
            elif not turn.cancelled() and not turn.exception() and turn.result():
                self.leave()  # it was let in just before it was cancelled
            raise

    def leave(self) -> None:
        self.running -= 1
        self.left_at = time.monotonic()

    def admit_waiting(self) -> None:
        for turn in self._take_waiting():
            self.running += 1
            turn.set_result(True)

    def refuse_waiting(self, error: RequestError) -> None:
        for turn in self._take_waiting():
            turn.set_exception(error)

    def close_for_good(self) -> None:
        """Send the waiting requests, and any later ones, back to look their model up again."""
        self.is_open = False
        self._is_gone = True
        for turn in self._take_waiting():
            turn.set_result(False)

    def _take_waiting(self) -> list[asyncio.Future[bool]]:
        waiting = [turn for turn in self.waiting if not turn.done()]
        self.waiting = []
        return waiting
