"""Runs the requests of one API call on the workers, and parses their outputs into events."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import aclosing, closing
from typing import Protocol, TypeVar

from ...workers.common.executors import TEXT_EXECUTOR
from ...workers.common.protocol.errors import InvalidRequest, TimedOut
from ...workers.common.protocol.outputs import Output
from ...workers.common.protocol.requests import Request
from ...workers.common.protocol.version import FrontendVersion
from ...workers.common.protocol.worker_info import WorkerInfo
from .events import Choice, Prompt, Usage
from .grammars.answers import AnswerCheck
from .options.options import Caller, Options, PromisedSchema
from .tools.parsing import TextParser

_PROMPTS_AT_ONCE = 64  # so that one long list cannot fill the queues and be refused by itself
_INLINE_TOKENS = 1024  # a whole reply or a backlog with more is parsed off the event loop

Item = TypeVar("Item")
_Numbered = tuple[int, Output]  # a prompt's index, and an output of its request


class Stream(Protocol):
    """One request's outputs, across any failover. Only the first output has a `prefill`."""

    worker_id: str

    def __aiter__(self) -> AsyncIterator[Output]:
        """Yields outputs up to the finished one. A failure is raised as a `RequestError`."""

    def close(self) -> None:
        """Stops the work and frees what it holds. It is safe to call at any time, and twice."""


class Generator(Protocol):
    """The workers as one API call uses them. One version of the model runs all its requests."""

    async def worker_info(self) -> WorkerInfo: ...

    async def generate(self, request: Request, timeout_s: float | None) -> Stream:
        """Returns once a worker has accepted the request, so a refusal precedes any reply."""


class Workers(Protocol):
    """The workers of one generating model."""

    def session(self, frontend: FrontendVersion) -> Generator:
        """Returns a generator that uses only workers with this tokenizer and config."""


class Generation:
    """The validated requests of one API call, one for each prompt.

    Run it once, with `stream` or `gather`. Nothing reaches a worker before then.
    """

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
        self.unenforced = sorted(unenforced)  # schema keywords that the grammar leaves out
        self.options = options  # with the deployment's defaults
        self.prompts = [Prompt(request.prompt) for request in requests]
        self.usage = Usage(sum(len(request.prompt) for request in requests))
        self.n = requests[0].n  # choices for each prompt
        self.worker_id = ""  # the worker that accepted a request or sent an output most recently
        self.model_version = ""  # of the first output, if a router has said
        self.on_output: Callable[[Request, Output], None] | None = None  # sees each output
        # Given a worker's refusal of the only request, this may return a generation to run instead.
        self.recover: Callable[[InvalidRequest], Awaitable[Generation | None]] | None = None
        self._generator = generator
        self._requests = requests
        self._deadline = None if options.timeout is None else caller.arrival + options.timeout
        self._max_reply_tokens = caller.limits.reply_tokens
        self._parsers: defaultdict[int, TextParser] = defaultdict(parser)
        self._check: AnswerCheck | None = None
        answer_format = options.answer_format
        if unenforced and isinstance(answer_format, PromisedSchema) and answer_format.definition:
            self._check = AnswerCheck(answer_format.definition, unenforced, caller)

    def stream(self) -> AsyncGenerator[list[Choice], None]:
        """Yields the pieces of choices that each output adds. Closing it stops all the work."""
        return self._checked_stream(self._check) if self._check else self._outputs(self._parse)

    async def gather(self) -> list[Choice]:
        """Returns the whole choices, in order. Cancelling it stops all the work."""
        merged = [Output(request.id) for request in self._requests]
        alternatives = self._requests[0].logprobs
        logprobs_held = 0
        async with aclosing(self._outputs(_numbered)) as outputs:
            async for prompt_index, output in outputs:
                if alternatives is not None:
                    logprobs_held += (1 + alternatives) * sum(
                        len(delta.token_ids) for delta in output.deltas
                    )
                    if self._requests[0].sampling.reports_mask:
                        entries = (entry for each in output.deltas for entry in each.logprobs or ())
                        logprobs_held += sum(len(entry.sampling_mask) for entry in entries)
                    self._check_logprobs_held(logprobs_held)
                merged[prompt_index].extend(output)
        tokens = sum(len(delta.token_ids) for output in merged for delta in output.deltas)
        if tokens > _INLINE_TOKENS:
            choices = await TEXT_EXECUTOR.run(self.tenant.id, self._whole_choices, merged)
        else:
            choices = self._whole_choices(merged)
        if self._check:
            await self._check.add(choices)
        return choices

    async def _checked_stream(self, check: AnswerCheck) -> AsyncGenerator[list[Choice], None]:
        """Streams while validating finished answers against their schema.

        An invalid answer's last piece is never sent, so its client sees no finish reason.
        """
        async with aclosing(self._outputs(self._parse)) as pieces:
            async for choices in pieces:
                await check.add(choices)
                yield choices

    def _whole_choices(self, merged: list[Output]) -> list[Choice]:
        choices = [choice for item in enumerate(merged) for choice in self._parse(*item)]
        return sorted(choices, key=lambda choice: choice.index)

    def _check_logprobs_held(self, tokens: int) -> None:
        if tokens > self._max_reply_tokens:
            raise InvalidRequest(
                f"The reply's logprobs have outgrown this server's {self._max_reply_tokens} "
                "tokens and alternatives; stream it, or ask for fewer.",
                "logprobs",
            )

    def _parse(self, prompt_index: int, output: Output) -> list[Choice]:
        """Parses one output into pieces of choices, and adds its tokens to `usage`."""
        prompt = self.prompts[prompt_index]
        usage = self.usage
        choices = []
        if (prefill := output.prefill) is not None:
            prompt.cached_tokens, prompt.logprobs = prefill.cached_tokens, prefill.logprobs
            self.model_version = self.model_version or prefill.model_version
            usage.cached_tokens += prefill.cached_tokens
        usage.accepted_prediction_tokens += output.accepted_prediction_tokens
        usage.rejected_prediction_tokens += output.rejected_prediction_tokens
        for delta in output.deltas:
            index = prompt_index * self.n + delta.index
            text, ids, finish = delta.text, delta.token_ids, delta.finish_reason
            parser = self._parsers[index]
            counted = parser.reasoning_tokens
            events = parser.feed(text, ids, finish)
            usage.reasoning_tokens += parser.reasoning_tokens - counted
            choices.append(
                Choice(
                    index,
                    prompt,
                    events,
                    text,
                    ids,
                    delta.logprobs,
                    finish,
                    delta.score,
                    delta.stop_string,
                    delta.weight_versions,
                )
            )
            usage.completion_tokens += len(ids)
        return choices

    def _outputs(self, read: Callable[[int, Output], Item]) -> AsyncGenerator[Item, None]:
        """Runs the requests, and yields `read(prompt_index, output)` for each output."""
        return (
            self._outputs_of_one(0, read)
            if len(self._requests) == 1
            else self._outputs_of_all(read)
        )

    async def _outputs_of_one(
        self, prompt_index: int, read: Callable[[int, Output], Item]
    ) -> AsyncGenerator[Item, None]:
        while True:
            request = self._requests[prompt_index]
            output = None
            try:
                with closing(await self._generator.generate(request, self._time_left())) as stream:
                    self.worker_id = stream.worker_id
                    async for output in stream:
                        self.worker_id = stream.worker_id
                        if self.on_output:
                            self.on_output(request, output)
                        if read is not _numbered and _is_backlog(output):
                            yield await TEXT_EXECUTOR.run(
                                self.tenant.id, read, prompt_index, output
                            )
                        else:
                            yield read(prompt_index, output)
                return
            except InvalidRequest as error:
                if output is not None or not await self._recovered(error):
                    raise

    def _time_left(self) -> float | None:
        timeout_s = None if self._deadline is None else self._deadline - time.monotonic()
        if timeout_s is not None and timeout_s <= 0:
            raise TimedOut("The timeout passed before the request reached a worker.", "timeout")
        return timeout_s

    async def _recovered(self, error: InvalidRequest) -> bool:
        """Takes the prompt that `recover` gives for an error. Returns whether it gave one."""
        other = await self.recover(error) if self.recover else None
        if other is None:
            return False
        self._requests = other._requests
        self.prompts = other.prompts
        self.usage.prompt_tokens = other.usage.prompt_tokens
        self.recover = other.recover
        return True

    async def _outputs_of_all(
        self, read: Callable[[int, Output], Item]
    ) -> AsyncGenerator[Item, None]:
        """Merges the outputs of all prompts, of which `_PROMPTS_AT_ONCE` run at a time."""
        unstarted = iter(range(len(self._requests)))
        unfinished = len(self._requests)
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
                prompt_index, output = item
                if output.finished:
                    unfinished -= 1
                if read is not _numbered and _is_backlog(output):
                    yield await TEXT_EXECUTOR.run(self.tenant.id, read, prompt_index, output)
                else:
                    yield read(prompt_index, output)
            await asyncio.wait(tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _forward(
        self, unstarted: Iterator[int], queue: asyncio.Queue[_Numbered | Exception]
    ) -> None:
        """Runs unstarted prompts one after another, and queues their outputs or the first error."""
        try:
            for prompt_index in unstarted:
                async with aclosing(self._outputs_of_one(prompt_index, _numbered)) as outputs:
                    async for item in outputs:
                        await queue.put(item)
        except Exception as error:
            await queue.put(error)


def _is_backlog(output: Output) -> bool:
    """Whether an output is too large to parse on the event loop.

    Outputs merge while a client does not read. This runs for each output, so it measures only the
    first choice.
    """
    deltas = output.deltas
    return bool(deltas) and len(deltas) * len(deltas[0].token_ids) > _INLINE_TOKENS


def _numbered(prompt_index: int, output: Output) -> _Numbered:
    return prompt_index, output
