"""The outputs of all of a job's requests, as they come, and what they used."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, closing
from typing import Any

from ...workers.protocol.errors import TimedOut
from ...workers.protocol.outputs import Output
from ...workers.protocol.requests import Request
from ..frontend.service import Generator

_PROMPTS_AT_ONCE = 64  # so that one long list cannot fill the queues and be refused by itself

Numbered = tuple[int, Output]  # with the index of its prompt


class Answers:
    def __init__(
        self, generator: Generator, requests: list[Request], deadline: float | None
    ) -> None:
        self.worker_id = ""  # that sent the latest output
        self._generator, self._requests, self._deadline = generator, requests, deadline
        self._prompt_tokens = sum(len(request.prompt) for request in requests)
        self._completion_tokens = self._cached_tokens = self._accepted = self._rejected = 0

    def outputs(self) -> AsyncGenerator[Numbered, None]:
        """Closing this stops all the work."""
        return self._of_one(0) if len(self._requests) == 1 else self._of_all()

    def count(self, output: Output) -> None:
        for delta in output.deltas:
            self._completion_tokens += len(delta.token_ids)
        if output.prefill is not None:
            self._cached_tokens += output.prefill.cached_tokens
        self._accepted += output.accepted_prediction_tokens
        self._rejected += output.rejected_prediction_tokens

    def usage(self) -> dict[str, Any]:
        usage: dict[str, Any] = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
        if self._requests[0].prediction:
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": self._accepted,
                "rejected_prediction_tokens": self._rejected,
            }
        return usage

    async def _of_one(self, at: int) -> AsyncGenerator[Numbered, None]:
        timeout_s = None if self._deadline is None else self._deadline - time.monotonic()
        if timeout_s is not None and timeout_s <= 0:
            raise TimedOut("The timeout passed before the request reached a worker.", "timeout")
        with closing(await self._generator.generate(self._requests[at], timeout_s)) as stream:
            async for output in stream:
                self.worker_id = stream.worker_id
                yield at, output

    async def _of_all(self) -> AsyncGenerator[Numbered, None]:
        unstarted, unfinished = iter(range(len(self._requests))), len(self._requests)
        queue: asyncio.Queue[Numbered | Exception] = asyncio.Queue(_PROMPTS_AT_ONCE)
        lanes = range(min(unfinished, _PROMPTS_AT_ONCE))
        tasks = [asyncio.create_task(self._forward(unstarted, queue)) for _ in lanes]
        try:
            while unfinished:
                item = await queue.get()
                if isinstance(item, Exception):
                    raise item
                unfinished -= item[1].finished
                yield item
            await asyncio.wait(tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _forward(
        self, unstarted: Iterator[int], queue: asyncio.Queue[Numbered | Exception]
    ) -> None:
        try:
            for at in unstarted:
                async with aclosing(self._of_one(at)) as outputs:
                    async for item in outputs:
                        await queue.put(item)
        except Exception as error:
            await queue.put(error)
