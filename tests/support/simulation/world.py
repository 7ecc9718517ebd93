"""A virtual clock, and processes that run by it. Each is an event loop that can stop or die."""

import asyncio
import traceback
from collections import Counter
from heapq import heappop, heappush
from itertools import count
from random import Random


class World:
    """All chance comes from `rng`, and callbacks run by time and then in order, so runs repeat."""

    def __init__(self, seed):
        self.rng, self.now = Random(seed), 1.0
        self.counts, self.trace = Counter(), []
        self.failure = None
        self._processes, self._due, self._order = [], [], count()
        self._ending = False

    def time(self):
        return self.now

    def note(self, kind, *details):
        self.counts[kind] += 1
        self.trace.append((self.now, kind, *details))

    def fail(self, cause):
        """The first failure ends the run."""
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
        """Until that task ends, or something fails."""
        try:
            self._run(lambda: main.done() or self.failure)
            for task in [task for each in self._processes for task in each.tasks]:
                if task._log_traceback:  # nobody has seen its exception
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
                if (process := handle._loop).stopped:
                    process.held.append(handle)
                else:
                    asyncio._set_running_loop(process)
                    handle._run()
        finally:
            asyncio._set_running_loop(outer)

    def _end(self):
        """Unwind every task, even of the dead, so that none does so during a later run."""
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
    def __init__(self, world, name):
        super().__init__()
        self.set_debug(False)
        self.world, self.name = world, name
        self.stopped = self.dead = False
        self.tasks, self.held = [], []
        world.adopt(self)

    def freeze(self):
        self.stopped = True

    def thaw(self):
        if not self.dead:
            self.stopped, held, self.held = False, self.held, []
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
        """It runs whole, at some moment of the time that a thread might take."""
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
        if "future" not in context:  # those come whenever it is collected; `World.run` sees to them
            self.world.fail(context.get("exception") or context["message"])
