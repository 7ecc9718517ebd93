"""Updates the weights of a model in this process, and puts it to sleep."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Condition, Lock
from uuid import uuid4

from torch import Tensor

from ...configs.settings import WeightUpdateSettings
from ...router.frontend.events import Choice
from ...workers.common.protocol.control import SLEEP_PARTS, Weights
from ...workers.common.protocol.outputs import WeightSpan
from ...workers.engine.loop import EngineLoop
from ...workers.serving.training.weight_updates import WeightUpdates

NewWeights = str | PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


class LocalWeights:
    """Changes an engine only between calls, so that each call uses one version, on any thread."""

    def __init__(self, loop: EngineLoop, settings: WeightUpdateSettings) -> None:
        self.asleep: set[str] = set()  # the parts that have yet to be woken
        self._loop = loop
        parent = settings.folder and Path(settings.folder).expanduser()
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        self._copies = TemporaryDirectory(
            prefix="prefixserve-", dir=parent or None, ignore_cleanup_errors=True
        )
        self._updates = WeightUpdates(loop, Path(self._copies.name))
        self._level = 0
        self._changing = Lock()  # held for a whole update, sleep or waking
        self._entry = Lock()  # held to keep new calls out
        self._calls_changed = Condition()
        self._calls = 0

    def close(self) -> None:
        self._copies.cleanup()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the weights as they are while a call generates."""
        with self._entry, self._calls_changed:
            if self.asleep:
                raise RuntimeError("this LLM is asleep; call wake_up first")
            self._calls += 1
        try:
            yield
        finally:
            with self._calls_changed:
                self._calls -= 1
                self._calls_changed.notify_all()

    def label(self, answers: Sequence[Sequence[Choice]]) -> None:
        """Say in each choice that the present weights made it. Call this within `in_use`."""
        info = self._loop.worker_info
        assert info.version
        names = info.weight_version, info.version.id
        for choices in answers:
            for choice in choices:
                choice.weight_versions = [WeightSpan(*names, 0, len(choice.token_ids))]

    def update(self, new: NewWeights, name: str) -> None:
        weights = Weights(uuid4().hex, name=name)
        updates = self._updates
        with self._changing, ExitStack() as holding:
            is_alone = updates.loads_alone()
            try:
                if isinstance(new, str | PathLike):
                    weights = replace(weights, folder=str(Path(new).expanduser().absolute()))
                else:
                    writer = updates.tensor_writer(weights.id)
                    writer.add_all(new.items() if isinstance(new, Mapping) else new)
                    writer.finish()
                if is_alone:
                    holding.enter_context(self._between_calls())
                    updates.make_room()
                weights = replace(weights, digest=updates.stage(weights))
            except BaseException:
                updates.discard(weights)
                self._move_to(updates.current, self.asleep)
                raise
            if not is_alone:
                holding.enter_context(self._between_calls())
            self._move_to(weights, self.asleep)

    def sleep(self, level: int) -> None:
        if level not in (0, 1, 2):
            raise ValueError(f"level is {level!r}; use 0, 1 or 2")
        with self._changing, self._between_calls():
            self._level = level
            self._move_to(self._updates.current, set(SLEEP_PARTS))

    def wake_up(self, tags: Sequence[str] | None) -> None:
        if unknown := set(tags or ()) - {*SLEEP_PARTS, "scheduling"}:
            raise ValueError(f"tags has {min(unknown)!r}; use {' or '.join(SLEEP_PARTS)}")
        with self._changing:
            woken = set(tags if tags and self._level else SLEEP_PARTS)
            self._move_to(self._updates.current, self.asleep - woken)

    def _move_to(self, weights: Weights | None, asleep: set[str]) -> None:
        try:
            self._updates.move_to(weights, self._level, asleep)
        except BaseException:
            self.asleep = set(SLEEP_PARTS)  # Some part may lack its memory until `wake_up`.
            raise
        self.asleep = asleep

    @contextmanager
    def _between_calls(self) -> Iterator[None]:
        with self._entry:
            with self._calls_changed:
                self._calls_changed.wait_for(lambda: not self._calls)
            yield
