"""Turns a model's settings into an entry of the model table, and an entry into deployments."""

from collections.abc import Sequence
from typing import Any

import ray
from ray import serve
from ray._private.utils import estimate_available_memory
from ray.serve import Application

from ..configs.keys import ConfigError
from ..configs.settings import ModelSettings, Settings
from ..router import cluster
from ..router.table import planning
from ..router.table.entries import MAIN, Entry, Resources
from ..router.table.platform import Served, settings_of
from ..workers.models.checkpoint import Checkpoint
from ..workers.models.checkpoint.digest import digest_value
from .deployments import deployment_names, workers
from .placement import Hardware, place, place_beside, reservations
from .revisions import pin

PROCESS_GB = 0.5  # what a worker's process takes besides its weights and caches


class ServePlatform:
    """The model table's `Platform`. Each deploy makes one, and sends it to the routers."""

    def __init__(self, given: Settings) -> None:
        self.settings = settings = pin(place(given, Hardware.of_cluster()))
        self.build = planning.new_id()
        self.environment: dict[str, Any] = {}  # the application's runtime environment
        if ray.is_initialized():
            self.environment = dict(ray.get_runtime_context().runtime_env)
        self.configured: list[Entry] = []
        positions = [*range(len(given.models)), *range(len(given.encoders))]
        for position, model, written in zip(positions, settings.served, given.served, strict=True):
            entry = _entry(model, memory_gb(model) if settings.memory_gb else None)
            entry.deployments = [(MAIN, name) for name in deployment_names(model, position)]
            entry.config_digest = self.config_digest(written)
            self.configured.append(entry)
        if settings.memory_gb:
            planning.check_room(self.configured, {"memory": settings.memory_gb})

    def configured_deployments(self) -> dict[str, Application]:
        """Return the deployments of the config's models, by name."""
        return {
            name: self._workers(model, entry, name, None)
            for model, entry in zip(self.settings.served, self.configured, strict=True)
            for _, name in entry.deployments
        }

    def capacity(self) -> Resources:
        hardware = Hardware.of_cluster()
        capacity: Resources = {}
        if not hardware.grows:
            capacity = {"CPU": sum(hardware.node_cores), "GPU": hardware.gpus}
        if self.settings.memory_gb:
            capacity["memory"] = self.settings.memory_gb
        return capacity

    def config_digest(self, settings: Served) -> str:
        return digest_value([type(settings).__name__, settings.model_dump(mode="json")])

    def prepare(self, settings: Served, others: Sequence[Entry]) -> Entry:
        hardware = Hardware.of_cluster()
        # On one machine the weights are downloaded now, while any model that this replaces serves.
        is_one_machine = len(hardware.node_cores) == 1
        checkpoint = Checkpoint.of(settings, weights=is_one_machine)
        beside = [settings_of(other) for other in others]
        if isinstance(settings, ModelSettings):
            alone = Settings(models=(place_beside(settings, beside, hardware),))
        else:
            alone = Settings(encoders=(place_beside(settings, beside, hardware),))
        alone = pin(alone)
        model = alone.served[0]
        if is_one_machine and not (self.settings.memory_gb or model.gpus_per_worker):
            _check_free_memory(model, checkpoint)
        entry = _entry(model, _memory_gb_elsewhere(model) if self.settings.memory_gb else None)
        entry.deployments = planning.own_applications(entry.id, deployment_names(model, 0))
        return entry

    def deploy(self, entry: Entry, index: int, application: str) -> None:
        routers = serve.get_replica_context().app_name
        _, name = entry.deployments[index]
        cluster.run_beside(application, self._workers(settings_of(entry), entry, name, routers))

    def _workers(self, model: Served, entry: Entry, name: str, routers: str | None) -> Application:
        policy = {"application": routers, "build": self.build, "entry_id": entry.id}
        return workers(model, name, self.settings, self.environment, policy)


def memory_gb(model: Served) -> float:
    """Estimate the host memory of all the workers that a model may have. This imports torch."""
    from .cli.startup.memory import GIB, encoder_bytes, worker_bytes

    if isinstance(model, ModelSettings):
        size = model.max_replicas * sum(worker_bytes(model).values())
        return size / GIB + model.max_ranks * PROCESS_GB
    weights = 0 if model.gpus_per_worker else encoder_bytes(model)
    return model.workers * (weights / GIB + PROCESS_GB)


def _check_free_memory(model: Served, checkpoint: Checkpoint) -> None:
    """Without a budget, refuse a load that would plainly exhaust the memory of running models."""
    shrinks = isinstance(model, ModelSettings) and model.quantization
    stored = 0 if shrinks else sum(file.stat().st_size for file in checkpoint.weight_files)
    needed_gb = stored / 2**30 + model.workers * PROCESS_GB
    if needed_gb > (free_gb := estimate_available_memory() / 2**30):
        raise ConfigError(
            f"it needs at least {needed_gb:.1f} GiB of memory, but {free_gb:.1f} are free; unload "
            "a model first, or set `memory_gb`, under which models give way to each other"
        )


def _memory_gb_elsewhere(model: Served) -> float:
    """Run `memory_gb` in a process that then exits, since a router does without torch."""
    try:
        return ray.get(ray.remote(num_cpus=0, max_calls=1)(memory_gb).remote(model))
    except ray.exceptions.RayTaskError as error:
        raise ValueError(str(error.cause)) from None


def _entry(model: Served, memory: float | None) -> Entry:
    entry_id = planning.new_id()
    adapters = model.lora.adapters if isinstance(model, ModelSettings) else ()
    return Entry(
        id=entry_id,
        key=entry_id,
        names=[model.name, *model.aliases, *adapters],
        is_encoder=not isinstance(model, ModelSettings),
        settings=model.model_dump(mode="json", exclude_unset=True),
        deployments=[],
        needs=reservations(model) | ({"memory": memory} if memory else {}),
        on_demand=model.on_demand,
        idle_s=model.idle_s,
    )
