"""The real engine loop, with its thread replaced by turns that take virtual time."""

from contextlib import nullcontext, suppress
from types import SimpleNamespace

from prefixserve.workers.engine.loop import EngineLoop

from ..fake_accounts import assert_nothing_is_held, assert_references_are_exact

STEP_S, TOKEN_S = 0.05, 0.004
EMPTY_TURN_S = 0.001
MOST_EMPTY_TURNS = 1000
POISON = "poison"  # a request with this salt crashes any engine that runs it


class PlantedCrash(Exception):
    pass


class _Pause(BaseException):
    """Leaves the loop where its thread would wait. The next turn enters it again."""


class _Condition(nullcontext):
    def __init__(self, wake):
        super().__init__()
        self.waiting, self._wake = False, wake

    def wait_for(self, predicate):
        if not predicate():
            self.waiting = True
            raise _Pause

    def notify(self):
        if self.waiting:
            self.waiting = False
            self._wake()


class _Event:
    """`wait` only says how long the turn should take, unless `set` cuts it short."""

    def __init__(self, wake):
        self.nap_s, self._is_set, self._wake = None, False, wake

    def wait(self, timeout_s):
        self.nap_s = None if self._is_set else timeout_s

    def set(self):
        if self.nap_s:
            self._wake()
        else:
            self._is_set = True

    def clear(self):
        self._is_set = False


class SteppedLoop(EngineLoop):
    """It checks the engine's blocks after every step."""

    def __init__(self, process, engine, deliver):
        super().__init__(engine, deliver)
        self.crashes, self.stall_s = False, 0.0  # in its next step
        self._process, self._rng = process, process.world.rng
        self._thread = SimpleNamespace(
            start=self._plan_turn, is_alive=lambda: not self.done.done(), join=self._run
        )
        self._wake = _Condition(self._plan_turn)
        self._napping = engine.tiers._woken = _Event(self._plan_turn)
        self._next, self._stepped, self._late, self._empty_turns = None, False, [], 0

    def _plan_turn(self, delay_s=0.0):
        if self._next:
            self._next.cancel()
        self._next = self._process.call_later(delay_s, self._turn)

    def _turn(self):
        if self.done.done():
            return
        engine, self._stepped, self._napping.nap_s = self._engine, False, None
        before = len(engine.runner.steps)
        with suppress(_Pause):
            self._run()
        if self.done.done():
            return
        if self._wake.waiting:
            assert_nothing_is_held(engine.scheduler.cache, engine.worker_info.capacity)
            return
        assert_references_are_exact(engine)
        steps = engine.runner.steps[before:]
        tokens = sum(len(span.tokens) for step in steps for span in step.spans)
        work_s = (len(steps) * STEP_S + tokens * TOKEN_S) * self._rng.uniform(0.7, 1.3)
        self._empty_turns = 0 if steps or engine.tiers.busy else self._empty_turns + 1
        assert self._empty_turns < MOST_EMPTY_TURNS, "the engine spins, and runs nothing"
        stall_s, self.stall_s = self.stall_s, 0.0
        if stall_s:
            work_s, self._napping.nap_s = stall_s, None
        self._plan_turn(work_s or self._napping.nap_s or EMPTY_TURN_S)

    def _await_work(self):
        if self._stepped and not self._stopping:
            raise _Pause
        self._stepped, goes_on = True, super()._await_work()
        if self.crashes:
            raise PlantedCrash(f"the device of {self._process.name} has failed")
        if self._inbox and self._rng.random() < 0.3:  # some come while the step is scheduled
            early = self._rng.randrange(len(self._inbox))
            self._inbox, self._late = self._inbox[:early], self._inbox[early:]
        return goes_on

    def _deliver_and_receive(self):
        self._inbox[:0], self._late = self._late, []
        super()._deliver_and_receive()
        for request in [each.request for each in self._engine.scheduler.running]:
            if request.salt == POISON:
                self._process.world.note("crash by a request", self._process.name, request.id)
                raise PlantedCrash
