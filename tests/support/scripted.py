"""A `Generator` that says what a test tells it to, and remembers what it was asked."""

import asyncio

from prefixserve.workers.common.protocol.hashing import CacheIdentity
from prefixserve.workers.common.protocol.outputs import Delta, Output, Prefill, TokenLogprobs
from prefixserve.workers.common.protocol.worker_info import Capacity, WorkerInfo
from support.checkpoints import VOCABULARY

CONTEXT = 2048
HANG = object()


class Scripted:
    """Each item of `script` is a piece of text, an exception to raise, or `HANG`."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.script, self.finish, self.refusal = ["Hello", " there"], "stop", None
        self.vocabulary = VOCABULARY
        self.requests, self.timeouts, self.streams = [], [], []

    @property
    def last(self):
        return self.requests[-1]

    @property
    def open_streams(self):
        return sum(not stream.closed for stream in self.streams)

    def session(self, frontend):
        return self

    async def worker_info(self):
        capacity = Capacity(CONTEXT, sequences=256, step_tokens=512, blocks=2**15, block_size=16)
        return WorkerInfo(CacheIdentity("tiny", "float32", 16), capacity, self.vocabulary, "none")

    async def generate(self, request, timeout_s):
        if self.refusal is not None:
            raise self.refusal
        self.requests.append(request)
        self.timeouts.append(timeout_s)
        self.streams.append(_Stream(request, self.script, self.finish))
        return self.streams[-1]


class _Stream:
    worker_id = "scripted"

    def __init__(self, request, script, finish):
        self._request, self._script, self._finish = request, script, finish
        self.closed = False

    async def __aiter__(self):
        for at, item in enumerate(self._script):
            await (asyncio.Event().wait() if item is HANG else asyncio.sleep(0))
            if isinstance(item, Exception):
                raise item
            finish = self._finish if at == len(self._script) - 1 else None
            scores = None if self._request.logprobs is None else [TokenLogprobs(-1.0, ())]
            deltas = [
                Delta(index, [9], item, scores and scores[:], finish)
                for index in range(self._request.n)
            ]
            prefill = None if at else Prefill(cached_tokens=0, queue_s=0)
            yield Output(self._request.id, deltas, prefill, finished=finish is not None)

    def close(self):
        self.closed = True
