"""Running one call's requests, and reading their outputs as events."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Collection, Iterator
from contextlib import aclosing, closing
from typing import TypeVar

from ...workers.common.executors import TEXT_EXECUTOR
from ...workers.common.protocol.errors import InvalidRequest, TimedOut
from ...workers.common.protocol.outputs import Output
from ...workers.common.protocol.requests import Request
from .events import Choice, Prompt, Usage
from .grammars.answers import AnswerCheck
from .options.options import Caller, Options, PromisedSchema
from .service import Generator
from .tools.parsing import TextParser

_PROMPTS_AT_ONCE = 64  # so that one long list cannot fill the queues and be refused by itself
_INLINE_TOKENS = 1024  # a whole reply or a backlog with more is parsed off the event loop

Item = TypeVar("Item")
_Numbered = tuple[int, Output]  # with the index of its prompt


class Generation:
    """Checked, and ready to run once. Nothing reaches a worker before `stream` or `gather`."""

    def __init__(
        self,
        generator: Generator,
        requests: list[Request],
        options: Options,
        caller: Caller,
        parser: Callable[[], TextParser] = TextParser,
        unenforced: Collection[str] = (),
    ) -> None:
        self.id = caller.shown_id or caller.id
        self.tenant = caller.tenant
        self.unenforced = sorted(unenforced)  # keywords of its schemas
        self.options = options  # with the deployment's defaults
        self.prompts = [Prompt(request.prompt) for request in requests]
        self.usage = Usage(sum(len(request.prompt) for request in requests))
        self.n = requests[0].n  # choices for each prompt
        self.worker_id = ""  # that accepted it, or sent the latest output
        self.on_output: Callable[[Request, Output], None] | None = None  # as each arrives
        self._generator, self._requests = generator, requests
        self._deadline = options.timeout and caller.arrival + options.timeout
        self._most_tokens = caller.limits.reply_tokens
        self._parsers: defaultdict[int, TextParser] = defaultdict(parser)
        self._check: AnswerCheck | None = None
        wanted = options.answer_format
        if unenforced and isinstance(wanted, PromisedSchema) and wanted.definition:
            self._check = AnswerCheck(wanted.definition, unenforced, caller)

    def stream(self) -> AsyncGenerator[list[Choice], None]:
        """The pieces that each output adds. Closing this stops all the work."""
        return self._checked_stream(self._check) if self._check else self._outputs(self._read)

    async def gather(self) -> list[Choice]:
        """The whole choices, in order. Cancelling this stops all the work."""
        merged = [Output(request.id) for request in self._requests]
        asked, held = self._requests[0].logprobs, 0
        async with aclosing(self._outputs(_numbered)) as outputs:
            async for at, output in outputs:
                if asked is not None:
                    held += (1 + asked) * sum(len(delta.token_ids) for delta in output.deltas)
                    self._check_held(held)
                merged[at].extend(output)
        tokens = sum(len(delta.token_ids) for output in merged for delta in output.deltas)
        if tokens > _INLINE_TOKENS:
            choices = await TEXT_EXECUTOR.run(self.tenant.id, self._whole_choices, merged)
        else:
            choices = self._whole_choices(merged)
        if self._check:
            await self._check.add(choices)
        return choices

    async def _checked_stream(self, check: AnswerCheck) -> AsyncGenerator[list[Choice], None]:
        """An invalid answer's last piece is never sent, so its client sees no finish reason."""
        async with aclosing(self._outputs(self._read)) as pieces:
            async for choices in pieces:
                await check.add(choices)
                yield choices

    def _whole_choices(self, merged: list[Output]) -> list[Choice]:
        choices = [choice for item in enumerate(merged) for choice in self._read(*item)]
        return sorted(choices, key=lambda choice: choice.index)

    def _check_held(self, tokens: int) -> None:
        if tokens > self._most_tokens:
            raise InvalidRequest(
                f"The reply's logprobs have outgrown this server's {self._most_tokens} tokens and "
                "alternatives; stream it, or ask for fewer.",
                "logprobs",
            )

    def _read(self, at: int, output: Output) -> list[Choice]:
        prompt, usage, choices = self.prompts[at], self.usage, []
        if (prefill := output.prefill) is not None:
            prompt.cached_tokens, prompt.logprobs = prefill.cached_tokens, prefill.logprobs
            usage.cached_tokens += prefill.cached_tokens
        usage.accepted_prediction_tokens += output.accepted_prediction_tokens
        usage.rejected_prediction_tokens += output.rejected_prediction_tokens
        for delta in output.deltas:
            index, text, finish = at * self.n + delta.index, delta.text, delta.finish_reason
            ids, parser = delta.token_ids, self._parsers[index]
            counted = parser.reasoning_tokens
            events = parser.feed(text, ids, finish)
            usage.reasoning_tokens += parser.reasoning_tokens - counted
            choices.append(
                Choice(index, prompt, events, text, ids, delta.logprobs, finish, delta.score)
            )
            usage.completion_tokens += len(ids)
        return choices

    def _outputs(self, read: Callable[[int, Output], Item]) -> AsyncGenerator[Item, None]:
        return self._of_one(0, read) if len(self._requests) == 1 else self._of_all(read)

    async def _of_one(
        self, at: int, read: Callable[[int, Output], Item]
    ) -> AsyncGenerator[Item, None]:
        timeout_s = None if self._deadline is None else self._deadline - time.monotonic()
        if timeout_s is not None and timeout_s <= 0:
            raise TimedOut("The timeout passed before the request reached a worker.", "timeout")
        with closing(await self._generator.generate(self._requests[at], timeout_s)) as stream:
            self.worker_id = stream.worker_id
            async for output in stream:
                self.worker_id = stream.worker_id
                if self.on_output:
                    self.on_output(self._requests[at], output)
                if read is not _numbered and _is_backlog(output):
                    yield await TEXT_EXECUTOR.run(self.tenant.id, read, at, output)
                else:
                    yield read(at, output)

    async def _of_all(self, read: Callable[[int, Output], Item]) -> AsyncGenerator[Item, None]:
        unstarted, unfinished = iter(range(len(self._requests))), len(self._requests)
        queue: asyncio.Queue[_Numbered | Exception] = asyncio.Queue(_PROMPTS_AT_ONCE)
        tasks: list[asyncio.Task[None]] = []
        try:
            for _ in range(min(unfinished, _PROMPTS_AT_ONCE)):
                tasks.append(asyncio.create_task(self._forward(unstarted, queue)))
                await asyncio.sleep(0)  # dispatching hashes a prompt, so let other requests run
            while unfinished:
                item = await queue.get()
                if isinstance(item, Exception):
                    raise item
                unfinished -= item[1].finished
                if read is not _numbered and _is_backlog(item[1]):
                    yield await TEXT_EXECUTOR.run(self.tenant.id, read, *item)
                else:
                    yield read(*item)
            await asyncio.wait(tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _forward(
        self, unstarted: Iterator[int], queue: asyncio.Queue[_Numbered | Exception]
    ) -> None:
        try:
            for at in unstarted:
                async with aclosing(self._of_one(at, _numbered)) as outputs:
                    async for item in outputs:
                        await queue.put(item)
        except Exception as error:
            await queue.put(error)


def _is_backlog(output: Output) -> bool:
    """Outputs merge while a client does not read. One choice stands for all, as this runs often."""
    deltas = output.deltas
    return bool(deltas) and len(deltas) * len(deltas[0].token_ids) > _INLINE_TOKENS


def _numbered(at: int, output: Output) -> _Numbered:
    return at, output
