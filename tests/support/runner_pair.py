"""Two runners in step, as ranks would be. The second sees only what msgspec carries."""

from types import SimpleNamespace

from msgspec import msgpack

from prefixserve.workers.engine.step import Constraints, Step, StepResult


def carried(value, kind):
    return msgpack.decode(msgpack.encode(value), type=kind)


class _ImagePair:
    def __init__(self, first, second):
        self._both, self.rows = (first, second), first.rows

    def ready(self, cached_tokens):
        self._missing = [each for each in self._both if not each.ready(cached_tokens)]
        return not self._missing

    def encode(self):
        return self._missing[0].encode()


class RunnerPair:
    asynchronous = False

    def __init__(self, first, second):
        self._first, self._second = first, second
        self.resident_adapters = first.resident_adapters
        self.steps = []

    def prepare(self, request):
        both = self._first.prepare(request), self._second.prepare(request)
        images = _ImagePair(both[0].images, both[1].images) if request.media else None
        return SimpleNamespace(both=both, images=images)

    def submit(self, step):
        self.steps.append(step)
        future, echo = self._first.submit(step), self._second.submit(carried(step, Step))

        def result():
            assert carried(echo.result(), StepResult) == future.result()
            return future.result()

        return SimpleNamespace(result=result)

    def constrain(self, constraints):
        self._first.constrain(constraints)
        self._second.constrain(carried(constraints, Constraints))
