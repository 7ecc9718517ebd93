"""Dispatches the requests of one generating model to its workers, and reads their outputs."""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass, replace

from ...configs.settings import FailoverSettings, ModelSettings
from ...workers.common.fairness import admits
from ...workers.common.protocol.errors import Overloaded, RequestError, Unavailable, aborted
from ...workers.common.protocol.messages import (
    Cancel,
    EndQuarantine,
    Generate,
    GeneratorUpdate,
    TakeOver,
    WarmUp,
)
from ...workers.common.protocol.outputs import Output
from ...workers.common.protocol.peers import WARM_UP_PEERS, Fetch
from ...workers.common.protocol.requests import Request
from ...workers.common.protocol.version import FrontendVersion
from ...workers.common.protocol.worker_info import WorkerInfo
from ..routing.balancer import Balancer
from ..routing.ledger import Reservation, RoutingRequest
from .connection import GeneratorConnection, PrefillConnection
from .control import FleetControl
from .dispatcher import RESTART_S, Dispatcher
from .fleet import STRAGGLER_S, Discover, Fleet
from .pin import VersionPin
from .resets import Resets
from .routed_request import Attempt, RoutedRequest, Split
from .telemetry.generation_metrics import GenerationMetrics
from .versions import FleetVersions

# A suspect is cleared once each of its answers has grown by this many tokens. A request resumes
# where it stopped, so one that had crashed a worker would have crashed the next by then.
PROBATION_TOKENS = 16


class GeneratorDispatcher(Dispatcher[GeneratorConnection, RoutedRequest]):
    """The front end's `Workers` in a server: it routes, streams and fails over requests.

    Nothing awaits between choosing a worker and reserving it, so each choice sees all earlier ones.
    """

    def __init__(
        self,
        model: ModelSettings,
        failover: FailoverSettings,
        balancer: Balancer,
        discover: Discover,
        meter: GenerationMetrics,
        discover_prefillers: Discover | None = None,
    ) -> None:
        super().__init__(model.name, failover, GeneratorConnection, discover, model.workers)
        self.balancer = balancer
        self._max_requests = model.max_requests
        self._metrics = meter
        self._resets = Resets()
        self.control = FleetControl(model, self.connections, self._retry_parked)
        self._prefillers: Fleet[GeneratorConnection] | None = None
        if discover_prefillers:
            size = model.prefill_workers
            self._prefillers = Fleet(PrefillConnection, discover_prefillers, size, self)
        self._connections: dict[str, GeneratorConnection] = {}  # of both fleets
        self._versions = FleetVersions()

    @property
    def frontend(self) -> FrontendVersion | None:
        """The tokenizer and config that the router uses for new requests."""
        return self._versions.frontend

    @property
    def is_ready(self) -> bool:
        return any(worker.address.worker_info.matches(self.frontend) for worker in self.fleet.ready)

    def use_frontend(self, frontend: FrontendVersion) -> None:
        """Say which tokenizer and config the router uses for new requests from now on."""
        self._versions.use_frontend(frontend)
        self._retry_parked()

    async def start(self, restarted: bool = False) -> None:
        """Connect to the workers. Prefill workers are optional, so the start needs none of them."""
        patience_s = RESTART_S if restarted else STRAGGLER_S
        starts = [super().start(restarted)]
        if self._prefillers:
            starts.append(self._prefillers.start(0, patience_s))
        await asyncio.gather(*starts)

    def stop(self) -> None:
        super().stop()
        if self._prefillers:
            self._prefillers.stop()

    def connections(self) -> list[GeneratorConnection]:
        return list(self._connections.values())

    async def reset_cache(self, tenant: str | None) -> list[str]:
        """Empty every worker's cache, or one tenant's part of it, and return the workers' ids."""
        if not self._connections:
            raise Unavailable(f"{self.name!r} has no worker that could empty its cache.")
        return await self._resets.run(self.connections(), tenant)

    def session(self, frontend: FrontendVersion) -> "Session":
        """Return a generator for one API call, whose requests all use one version of the model."""
        return Session(self, VersionPin(frontend))

    async def worker_info(self, frontend: FrontendVersion | None = None) -> WorkerInfo:
        """Describe the workers with this tokenizer and config, waiting until one has connected."""
        if worker_info := self.known_worker_info(frontend):
            return worker_info
        try:
            async with asyncio.timeout(self._failover.worker_wait_s):
                worker_info = await self._versions.wait_for(frontend)
        except TimeoutError:
            raise self._no_worker() from None
        if worker_info is None:
            raise self._version_gone()
        return worker_info

    def known_worker_info(self, frontend: FrontendVersion | None) -> WorkerInfo | None:
        """Like `worker_info`, but return None if no such worker has connected yet."""
        return self._versions.worker_info(frontend)

    async def generate(
        self, request: Request, timeout_s: float | None, pin: VersionPin | None = None
    ) -> RoutedRequest:
        """Send a request to a worker, and return its stream of outputs once it is accepted."""
        pin = pin or VersionPin()
        worker_info = await self.worker_info(pin.frontend)
        routing_request = RoutingRequest.of(
            request, worker_info.identity, recurrent=worker_info.capacity.states > 0
        )
        state = RoutedRequest(request, routing_request, pin, timeout_s, self._end)
        self._assign(state)
        await state.accepted()
        return state

    def on_joined(self, worker: GeneratorConnection, snapshot: GeneratorUpdate) -> None:
        """Add a new worker to the balancer, with the snapshot of its cache."""
        self._versions.warn_if_unlike(worker, self.connections())
        self._connections[worker.id] = worker
        identity = worker.first_identity or worker.address.worker_info.worker_identity
        self.balancer.add_worker(
            worker.id, identity if worker.address.peer else None, worker.prefills_only
        )
        self.control.on_joined(worker)
        self.on_update(worker, snapshot)
        if worker.prefills_only:
            return
        if snapshot.report and not snapshot.report.events.stored:
            self._warm_up(worker)
        self._record_worker_info(worker.address.worker_info)
        super().on_joined(worker, snapshot)

    def on_update(self, worker: GeneratorConnection, update: GeneratorUpdate) -> None:
        """Give a worker's report to the balancer, and its outputs to their requests."""
        if update.report:
            self.balancer.apply(update.report)
        if update.reset:
            self._resets.confirm(worker.id, update.reset)
        if update.control or update.result or update.aborted or update.returned:
            self._on_control(worker, update)
        if worker.draining and not worker.handed_over:
            self._hand_over(worker)
        # A prefill worker sees only the prompt, so it cannot accept the whole request.
        state = worker.requests.get(update.accepted) if update.accepted else None
        if state and not worker.prefills_only:
            state.accept(worker.id)
        for output in update.outputs:
            if state := worker.requests.get(output.request_id):
                if worker.prefills_only:
                    self._on_prefill_output(state, output)
                elif output.error:
                    self._on_error(state, worker, output.error)
                else:
                    self._on_output(state, output)

    def on_lost(self, worker: GeneratorConnection) -> None:
        """Fail over a lost worker's requests. Losing a prefill worker counts as no failover."""
        del self._connections[worker.id]
        self.balancer.remove_worker(worker.id)
        self._resets.on_lost(worker.id)
        self.control.on_lost(worker)
        if worker.prefills_only:
            for state in list(worker.requests.values()):
                if not worker.draining:
                    self._suspect(state, worker)
                self._withdraw(state)
                self._assign(state)
        else:
            super().on_lost(worker)

    def _on_control(self, worker: GeneratorConnection, update: GeneratorUpdate) -> None:
        """Take in what a pause, an abort or a weight update has done at a worker."""
        if update.control:
            self.control.on_status(worker)
            if not (update.report or worker.prefills_only):  # `on_joined` handles the first
                self._record_worker_info(update.control.worker_info)
                self._retry_parked()
        if update.result:
            self.control.on_result(worker, update.result)
        for attempt_id in update.returned:
            if state := worker.requests.get(attempt_id):
                self._withdraw(state)
                state.was_moved = True
                self._assign(state)
        for attempt_id in update.aborted:
            if state := worker.requests.get(attempt_id):
                self._abort(state, worker)

    def _abort(self, state: RoutedRequest, worker: GeneratorConnection) -> None:
        """End a request with the tokens that it has, unless it lacks its prompt's logprobs."""
        transcript = state.transcript
        if transcript.request.prompt_logprobs and not transcript.prefill:
            self._end(state, aborted())
        else:
            state.accept(worker.id)
            self._on_output(state, transcript.aborted())

    def _warm_up(self, worker: GeneratorConnection) -> None:
        """Ask a worker with an empty cache to fetch hot prefixes from its busiest peers."""
        used = [each.id for each in self.fleet.ready if each is not worker and each.stats.steps]
        peers = [self._connections[name] for name in self.balancer.peers(worker.id, used)]
        peers.sort(key=lambda peer: -(peer.load.running + peer.load.waiting))
        if addresses := [peer.address.peer for peer in peers if peer.address.peer]:
            worker.warming = True
            worker.send(WarmUp(f"warm/{worker.id}", addresses[:WARM_UP_PEERS], len(peers) + 1))

    def _hand_over(self, worker: GeneratorConnection) -> None:
        """Ask each peer of a draining worker to fetch a part of its hottest prefixes."""
        worker.handed_over = True
        if self.balancer.is_leader and (peer := worker.address.peer):
            successors = self.balancer.peers(worker.id, [other.id for other in self.fleet.ready])
            for index, successor in enumerate(successors):
                self._connections[successor].send(
                    TakeOver(f"drain/{worker.id}", peer, index, len(successors))
                )

    def _record_worker_info(self, new: WorkerInfo) -> None:
        connected = [worker.address.worker_info for worker in self.fleet.workers.values()]
        self._versions.record(new, connected, self.control.state.weights_id)

    def _may_run(self, state: RoutedRequest, worker: GeneratorConnection) -> bool:
        return self.control.allows(worker) and state.pin.allows(worker.address.worker_info)

    def _workers_for(self, state: RoutedRequest) -> list[GeneratorConnection]:
        """Avoid the workers that are still changing their weights, which hold requests back."""
        workers = super()._workers_for(state)
        return [worker for worker in workers if worker.is_settled] or workers

    def _is_stranded(self, state: RoutedRequest) -> bool:
        expects_worker = any(map(self.control.is_behind, self.fleet.ready))
        return not expects_worker and super()._is_stranded(state)

    def _has_old_version(self, state: RoutedRequest) -> bool:
        return state.pin.identity is not None or self._versions.is_outdated(state.pin.frontend)

    def _no_worker(self) -> Unavailable:
        error = super()._no_worker()
        for worker in self.fleet.ready:
            if worker.control and worker.control.error:
                return Unavailable(
                    f"{error.message} Worker {worker.id} could not load its weights."
                )
        if self.is_ready or not self.fleet.ready:
            return error
        return Unavailable(
            f"{error.message} The workers that are ready have another tokenizer or config than "
            "this router, as they may during a deploy."
        )

    def _assign(self, state: RoutedRequest) -> None:
        """Send the request to the worker that the balancer chooses, or else park or refuse it."""
        ready = self._workers_for(state)
        moved = state.was_moved or state.was_split  # no full queue refuses such a request
        allowed = [
            worker.id
            for worker in ready
            if worker.id not in state.refused_by
            and (moved or self._admits_request(state, worker.requests.values()))
        ]
        allowed = [name for name in allowed if not self._connections[name].warming] or allowed
        state.attempts += 1
        attempt_id = f"{state.request_id}/{state.attempts}"
        routing_request = replace(state.routing_request, id=attempt_id)
        reservation = self.balancer.reserve(routing_request, allowed, self._free_prefillers(state))
        if reservation:
            worker = self._connections[reservation.worker_id]
            state.attempt = Attempt(attempt_id, worker, reservation, state.moves)
            if reservation.prefill_only:
                state.was_split = True
            else:  # only a worker that adds to the answer fixes the version
                state.pin.hold(state.request_id, worker.address.worker_info)
            self._send(
                worker,
                state,
                Generate(attempt_id, self._request_to_send(state, reservation), moved),
            )
        elif not ready and (moved or self._admits_request(state, self._parked)):
            self._park(state)
        else:
            self._end(state, self._overloaded())

    def _admits_request(self, state: RoutedRequest, queued: Collection[RoutedRequest]) -> bool:
        tenants = (other.routing_request.tenant for other in queued)
        return admits(state.routing_request.tenant, tenants, len(queued), self._max_requests)

    def _free_prefillers(self, state: RoutedRequest) -> list[str]:
        """Return the prefill workers that could take the request. It may be split only once."""
        is_new = not (state.was_moved or state.was_split)
        ready = self._prefillers.ready if self._prefillers and is_new else []
        return [
            worker.id
            for worker in ready
            if len(worker.requests) < self._max_requests
            and worker.is_settled
            and self.control.allows(worker)
        ]

    def _request_to_send(self, state: RoutedRequest, reservation: Reservation) -> Request:
        """Return what is left to do of the request, with the peer that has its prefix, if any."""
        request = state.transcript.remainder(reservation.routing_request.id)
        reuse = reservation.reuse
        if reuse.peer_id and (peer := self._connections[reuse.peer_id].address.peer):
            worker_info = self._connections[reuse.peer_id].address.worker_info
            blocks = reuse.tokens // worker_info.identity.block_size
            request = replace(request, fetch=Fetch(peer, blocks))
        return request.for_prefill() if reservation.prefill_only else request

    def _on_prefill_output(self, state: RoutedRequest, output: Output) -> None:
        """Take in an output from a prefill worker.

        However the prefill ends, the request goes on to a generating worker. At worst that worker
        computes the prompt again.
        """
        assert state.attempt
        if output.prefill:
            state.split = Split(output.prefill, state.attempt.reservation.cached_tokens)
            state.attempt.answer(output)
            self._metrics.split_prefill()
        if output.finished:
            self._withdraw(state, output_tokens=0)
            self._assign(state)

    def _on_output(self, state: RoutedRequest, output: Output) -> None:
        """Record an output from a generating worker, and pass it to the request's reader."""
        attempt = state.attempt
        transcript = state.transcript
        assert attempt
        if not attempt.answered_at:
            attempt.answer(output)
            self.balancer.first_token(attempt.reservation)
            # The worker may have changed its weights while it held the request back.
            worker_info = attempt.worker.address.worker_info
            state.pin.hold(state.request_id, worker_info)
            transcript.use_weights(worker_info)
        predicted_tokens = attempt.reservation.cached_tokens
        if state.split and output.prefill:
            state.split.credit(output.prefill)
            predicted_tokens = min(predicted_tokens, state.split.predicted_cached_tokens)
        try:
            transcript.record(output)
        except RequestError as error:
            self._end(state, error)
            return
        self._metrics.output(state, output, predicted_tokens)
        state.put(output)
        if output.finished:
            self._withdraw(state, transcript.tokens)
            self._end(state, None, finished=True)
        elif state.suspected_losses and transcript.tokens >= state.probation_ends_at_tokens:
            if state.needs_quarantine:
                attempt.worker.send(EndQuarantine(attempt.id))
            state.suspected_losses = 0

    def _on_error(
        self, state: RoutedRequest, worker: GeneratorConnection, error: RequestError
    ) -> None:
        """Try another worker if this one is full or stopping. Other errors end the request."""
        if isinstance(error, Overloaded):  # other routers have filled the worker's queue
            state.refused_by.add(worker.id)
            self._withdraw(state)
            self._assign(state)
        elif isinstance(error, Unavailable):
            self._move(state, counts=worker.quarantined is None)
        else:
            self._end(state, error)

    def _suspect(self, state: RoutedRequest, worker: GeneratorConnection) -> None:
        super()._suspect(state, worker)
        transcript = state.transcript
        state.probation_ends_at_tokens = transcript.tokens + PROBATION_TOKENS * transcript.request.n

    def _count_failover(self, state: RoutedRequest) -> None:
        state.refused_by.clear()
        self._metrics.failover()

    def _withdraw(self, state: RoutedRequest, output_tokens: int | None = None) -> None:
        """Take the request off its worker. Pass `output_tokens` only if it finished there."""
        if attempt := state.attempt:
            state.attempt = None
            attempt.left_at = time.monotonic()
            state.past_attempts.append(attempt)
            self.balancer.release(attempt.reservation, output_tokens)
            del attempt.worker.requests[attempt.id]
            if not (state.transcript.prefill or state.transcript.tokens):
                state.pin.release(state.request_id)
            if output_tokens is None:
                attempt.worker.send(Cancel(attempt.id))

    def _end(
        self, state: RoutedRequest, error: RequestError | None, *, finished: bool = False
    ) -> None:
        """End the request, once. With neither an error nor `finished`, its reader has left."""
        if not state.ended:
            self._withdraw(state)
            self._unpark(state)
            state.end(error)
            self._metrics.ended(state, error, finished)


@dataclass(frozen=True, slots=True)
class Session:
    """The front end's `Generator` for one API call. Its requests share one version pin."""

    dispatcher: GeneratorDispatcher
    pin: VersionPin

    async def worker_info(self) -> WorkerInfo:
        return await self.dispatcher.worker_info(self.pin.frontend)

    async def generate(self, request: Request, timeout_s: float | None) -> RoutedRequest:
        return await self.dispatcher.generate(request, timeout_s, self.pin)
