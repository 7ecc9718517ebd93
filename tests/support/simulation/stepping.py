"""The real engine loop, with its thread replaced by turns that take virtual time."""

from contextlib import nullcontext, suppress
from types import SimpleNamespace

from prefixserve.workers.engine.loop import EngineLoop

from ..fake_accounts import assert_nothing_is_held, assert_references_are_exact

STEP_S, TOKEN_S = 0.05, 0.004
EMPTY_TURN_S = 0.001
MAX_EMPTY_TURNS = 1000
POISON = "poison"  # a request with this salt crashes any engine that runs it


class PlantedCrash(Exception):
    """An engine's crash that the simulation has caused on purpose."""


class _Pause(BaseException):
    """Leaves the loop where its thread would wait. The next turn enters it again."""


class _Condition(nullcontext):
    """Stands in for the loop's `threading.Condition`: waiting ends the turn."""

    def __init__(self, wake):
        super().__init__()
        self.waiting = False
        self._wake = wake

    def wait_for(self, predicate):
        if not predicate():
            self.waiting = True
            raise _Pause

    def notify(self):
        if self.waiting:
            self.waiting = False
            self._wake()


class _Event:
    """Stands in for the tiers' `threading.Event`.

    `wait` only records how long the turn should take, and `set` cuts that time short.
    """

    def __init__(self, wake):
        self.sleep_s = None
        self._is_set = False
        self._wake = wake

    def wait(self, timeout_s):
        self.sleep_s = None if self._is_set else timeout_s

    def set(self):
        if self.sleep_s:
            self._wake()
        else:
            self._is_set = True

    def clear(self):
        self._is_set = False


class SteppedLoop(EngineLoop):
    """Runs one step in each turn, and checks the references to the engine's blocks after it."""

    def __init__(self, process, engine, deliver):
        super().__init__(engine, deliver)
        self.crashes = False  # whether the next step raises
        self.stall_s = 0.0  # how long the next step stalls
        self._process = process
        self._rng = process.world.rng
        self._thread = SimpleNamespace(
            start=self._plan_turn, is_alive=lambda: not self.done.done(), join=self._run
        )
        self._wake = _Condition(self._plan_turn)
        self._tiers_event = engine.tiers._woken = _Event(self._plan_turn)
        self._next = None  # the timer of the next turn
        self._stepped = False  # whether this turn has had its one step
        self._late = []  # messages that arrive only after the step is scheduled
        self._empty_turns = 0

    def stall_now(self, seconds):
        """Begin a turn that stalls, so that no message which is posted later is taken in first."""
        self.stall_s = seconds
        self.cancel("nothing")
        self._plan_turn()

    def _plan_turn(self, delay_s=0.0):
        if self._next:
            self._next.cancel()
        self._next = self._process.call_later(delay_s, self._turn)

    def _turn(self):
        if self.done.done():
            return
        engine = self._engine
        self._stepped = False
        self._tiers_event.sleep_s = None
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
        tokens = sum(len(chunk.tokens) for step in steps for chunk in step.chunks)
        work_s = (len(steps) * STEP_S + tokens * TOKEN_S) * self._rng.uniform(0.7, 1.3)
        self._empty_turns = 0 if steps or engine.tiers.busy else self._empty_turns + 1
        assert self._empty_turns < MAX_EMPTY_TURNS, "the engine spins, and runs nothing"
        stall_s, self.stall_s = self.stall_s, 0.0
        if stall_s:
            work_s = stall_s
            self._tiers_event.sleep_s = None
        self._plan_turn(work_s or self._tiers_event.sleep_s or EMPTY_TURN_S)

    def _await_work(self):
        if self._stepped and not self._stopping:
            raise _Pause
        goes_on = super()._await_work()
        self._stepped = True
        if self.crashes:
            raise PlantedCrash(f"the device of {self._process.name} has failed")
        if self._inbox and self._rng.random() < 0.3:  # Some arrive during scheduling.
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
