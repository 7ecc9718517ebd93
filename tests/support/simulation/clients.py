"""Requests of every kind, and clients that check each piece of an answer against the oracle."""

import asyncio
from dataclasses import replace
from itertools import count

from prefixserve.workers.common.protocol.errors import (
    Overloaded,
    RequestError,
    TimedOut,
    Unavailable,
)
from prefixserve.workers.common.protocol.outputs import Delta
from prefixserve.workers.common.protocol.requests import (
    Adapter,
    Beams,
    Request,
    Sampling,
    Stops,
    Tenant,
)

from ..fake_runner import SIZE
from ..oracle import expected_answers, expected_logprobs
from .fleet import LONGEST_ANSWER, LONGEST_PROMPT, WIDEST
from .stepping import POISON

TENANTS = Tenant("a"), Tenant("a"), Tenant("a"), Tenant("b", 3), Tenant("c")
ADAPTERS = *[None] * 10, Adapter("a", b"a", ""), Adapter("b", b"b", "")


class Traffic:
    """Makes random requests. Their prompts share a few prefixes, or continue earlier answers."""

    def __init__(self, fleet):
        self.clients = []
        self._fleet = fleet
        self._rng = fleet.world.rng
        self._prefixes = [self._rng.choices(range(SIZE), k=LONGEST_PROMPT) for _ in range(2)]
        self._numbers = count()

    def send(self, poisoned=False):
        rng, model = self._rng, self._fleet.design.model
        if routers := [each for each in self._fleet.routers if each.listens]:
            request = self._request()
            if poisoned:
                request = replace(request, salt=POISON)
            expected = expected_answers(request, model)
            if not request.beams and rng.random() < 0.3:  # a prediction that is mostly right
                guess = [token if rng.random() < 0.9 else 1 for token in expected[0].token_ids]
                request = replace(request, prediction=tuple(guess))
            self.clients.append(Client(rng.choice(routers), request, expected, model))

    def _request(self):
        rng = self._rng
        prompt = rng.choice(self._prefixes)[: rng.randint(1, LONGEST_PROMPT)]
        tenant, adapter = rng.choice(TENANTS), rng.choice(ADAPTERS)
        if self.clients and rng.random() < 0.3:
            earlier = rng.choice(self.clients[-10:])
            prompt = [*earlier.request.prompt, *earlier.expected[0].token_ids]
            tenant, adapter = earlier.request.tenant, earlier.request.adapter
        prompt = (prompt + rng.choices(range(SIZE), k=rng.choice([0, 3])))[:LONGEST_PROMPT]
        beams = Beams(rng.randint(1, WIDEST)) if rng.random() < 0.15 else None
        n = rng.choice([1, 1, 1, beams.width if beams else rng.randint(2, WIDEST)])
        stops = Stops(
            rng.choice([1 if beams else 0, 1, 6, 10, 10, *[LONGEST_ANSWER] * 3]),
            token_ids=frozenset(rng.choice([[], [], [], [0]])),
            strings=rng.choice([(), ("bc", "dde")]),
        )
        logprobs = rng.choice([None, None, 2])
        return Request(
            f"request-{next(self._numbers)}",
            prompt,
            stops,
            Sampling((rng.choice([0.0, 1.0]),) * n, seed=rng.randrange(3)),
            beams,
            logprobs,
            prompt_logprobs=bool(logprobs) and not beams and rng.random() < 0.2,
            salt=tenant.id,
            tenant=tenant,
            priority=rng.choice([0, 0, 1]),
            adapter=adapter,
        )


class Client:
    """Reads one request's stream. Like an HTTP handler, it runs in its router and dies with it."""

    def __init__(self, router, request, expected, model):
        self.router = router
        self.request = request
        self.expected = expected
        self.outcome = None
        self.stream = None
        self.tokens = 0
        self._world = router.process.world
        self._model = model
        self._read = [Delta(index, [], "") for index in range(request.n)]
        self._prefills = 0
        rng = self._world.rng
        self._timeout_s = rng.expovariate(1) if rng.random() < 0.04 else None
        self._leaves_after_s = (
            rng.expovariate(rng.choice([1, 100])) if rng.random() < 0.12 else None
        )
        self._pause_s = rng.choice([0, 0, 0, 0.3])
        router.clients.append(self)
        router.process.create_task(self._run())

    @property
    def is_waiting(self):
        return not self.outcome and not self.router.process.dead

    async def _run(self):
        try:
            self.outcome = await self._ask()
        except (AssertionError, RequestError) as error:
            what = "lost" if isinstance(error, RequestError) else "altered"
            self._world.fail(f"A stream was {what}: {error}\n{self.request}")
        else:
            self._world.note(f"stream {self.outcome}", self.request.id, self.tokens)

    async def _ask(self):
        """Make the request, and return how it ended. An outcome that is not allowed raises."""
        dispatcher = self.router.dispatcher
        await dispatcher.worker_info()
        try:
            async with asyncio.timeout(self._leaves_after_s):
                self.stream = await dispatcher.generate(self.request, self._timeout_s)
                await self._follow()
        except TimeoutError:
            if self.stream:
                self.stream.close()
            return "cancelled"
        except RequestError as error:
            if error.harmful:
                assert self.request.salt == POISON, "an innocent request was told not to retry"
                return "given up as poisoned"
            if isinstance(error, Unavailable) and (reason := dispatcher.excuse(self.request)):
                prefix = "poisoned, " if self.request.salt == POISON else ""
                return f"{prefix}given up {reason}"
            if isinstance(error, TimedOut) and self._timeout_s is not None:
                return "timed out"
            if isinstance(error, Overloaded) and not self.stream:
                return "refused"
            raise
        assert self._read == self.expected, f"{self._read} is not {self.expected}"
        self._world.counts["stream moved"] += self.stream.moves > 0
        return "finished"

    async def _follow(self):
        async for output in self.stream:
            self._check_prefill(output)
            for delta in output.deltas:
                self._check(delta)
            if self._pause_s:
                await asyncio.sleep(self._pause_s)

    def _check_prefill(self, output):
        prefill, prompt = output.prefill, self.request.prompt
        self._prefills += prefill is not None
        assert self._prefills == 1, f"the prompt was told of {self._prefills} times"
        if prefill:
            assert prefill.cached_tokens <= len(prompt), f"{prefill} has too many cached tokens"
        if prefill and self.request.prompt_logprobs:
            expected = expected_logprobs(prompt, 1, self.request.logprobs, self._model)
            assert prefill.logprobs == expected, "the prompt's logprobs differ"

    def _check(self, delta):
        """Check that a delta continues the expected answer, since the reader may leave early."""
        read, expected = self._read[delta.index], self.expected[delta.index]
        assert not read.finish_reason, f"{delta} comes after the end of {read}"
        read.extend(delta)
        self.tokens += len(delta.token_ids)
        begins = read.token_ids == expected.token_ids[: len(read.token_ids)]
        assert begins and expected.text.startswith(read.text), f"{read} does not begin {expected}"
