"""A virtual clock, and processes that run by it. Each is an event loop that can stop or die."""

import asyncio
import traceback
from collections import Counter
from heapq import heappop, heappush
from itertools import count
from random import Random


class World:
    """The virtual clock, and the scheduler of every process's callbacks.

    All randomness comes from `rng`, and callbacks run by time and then in order, so a seed's run
    always repeats.
    """

    def __init__(self, seed):
        self.rng = Random(seed)
        self.now = 1.0
        self.counts = Counter()
        self.trace = []
        self.failure = None
        self._processes = []
        self._due = []  # a heap of (time, order, handle)
        self._order = count()
        self._ending = False

    def time(self):
        return self.now

    def note(self, kind, *details):
        """Count an event, and add it to the trace."""
        self.counts[kind] += 1
        self.trace.append((self.now, kind, *details))

    def fail(self, cause):
        """Record a failed check. The first failure ends the run."""
        if isinstance(cause, BaseException):
            cause = "".join(traceback.format_exception(cause))
        if not self._ending:
            self.failure = self.failure or cause

    def adopt(self, process):
        self._processes.append(process)

    def schedule(self, when, handle):
        if not self._ending or when <= self.now:
            heappush(self._due, (max(when, self.now), next(self._order), handle))
        return handle

    def run(self, main):
        """Run until the task `main` ends, or until something fails."""
        try:
            self._run(lambda: main.done() or self.failure)
            for task in [task for each in self._processes for task in each.tasks]:
                if task._log_traceback:  # Nobody has retrieved its exception.
                    self.fail(task.exception())
        finally:
            self._end()

    def _run(self, is_over):
        outer = asyncio._get_running_loop()
        try:
            while self._due and not is_over():
                self.now, _, handle = heappop(self._due)
                if handle.cancelled():
                    continue
                process = handle._loop
                if process.stopped:
                    process.held.append(handle)
                else:
                    asyncio._set_running_loop(process)
                    handle._run()
        finally:
            asyncio._set_running_loop(outer)

    def _end(self):
        """Unwind every task, even those of dead processes, so that none unwinds in a later run."""
        self._ending = True
        due, self._due = self._due, []
        for when, _, handle in sorted(due):
            self.schedule(when, handle)
        for process in self._processes:
            process.dead = False
            process.thaw()
        while tasks := [task for each in self._processes for task in each.tasks if not task.done()]:
            for task in tasks:
                task.cancel()
            self._run(lambda: False)
        for process in self._processes:
            process.close()


class Process(asyncio.BaseEventLoop):
    """An event loop on the world's clock, which can be frozen or killed."""

    def __init__(self, world, name):
        super().__init__()
        self.set_debug(False)
        self.world = world
        self.name = name
        self.stopped = self.dead = False
        self.tasks = []
        self.held = []  # the callbacks that fell due while the process was stopped
        world.adopt(self)

    def freeze(self):
        self.stopped = True

    def thaw(self):
        if not self.dead:
            self.stopped = False
            held, self.held = self.held, []
            for handle in held:
                self.world.schedule(self.world.now, handle)

    def kill(self):
        self.stopped = self.dead = True

    def time(self):
        return self.world.now

    def call_soon(self, callback, *args, context=None):
        return self.world.schedule(self.world.now, asyncio.Handle(callback, args, self, context))

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *args, context=None):
        return self.world.schedule(when, asyncio.TimerHandle(when, callback, args, self, context))

    def create_task(self, coro, **options):
        self.tasks.append(super().create_task(coro, **options))
        return self.tasks[-1]

    def run_in_executor(self, executor, work, *args):
        """Run `work` all at once, after a random delay that stands for a thread's time."""
        future = self.create_future()

        def run():
            try:
                settle, outcome = future.set_result, work(*args)
            except BaseException as error:
                settle, outcome = future.set_exception, error
            if not future.cancelled():
                settle(outcome)

        self.call_later(self.world.rng.expovariate(100), run)
        return future

    def call_exception_handler(self, context):
        # A future's exception comes whenever it is collected, so `World.run` checks those instead.
        if "future" not in context:
            self.world.fail(context.get("exception") or context["message"])
