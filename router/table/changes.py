"""Loads, replaces and unloads models, for the admin routes and for a config that was read again."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from ...configs.encoder import EncoderSettings
from ...configs.keys import ConfigError, parse
from ...configs.settings import ModelSettings, Settings
from ...workers.common.protocol.errors import InvalidRequest, NotFound, RequestError
from ...workers.models.checkpoint import Checkpoint, GgufCheckpoint
from ..api.errors import Forbidden
from ..frontend.lora.registry import AdapterRegistry
from ..frontend.options.validation import shown
from . import planning
from .entries import Entry, Resources, Role, Table
from .follower import CHANGING_POLL_S, TableFollower
from .platform import Platform, Served
from .sources import Sources

logger = logging.getLogger(__name__)

_GENERATING_ARCHITECTURES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


class Conflict(RequestError):
    """Another change to the same model is under way."""

    status = 409


class Changes:
    """Implements the admin routes' `ModelChanges`. Each change returns once all routers have it."""

    def __init__(
        self,
        settings: Settings,
        platform: Platform,
        follower: TableFollower,
        adapters: AdapterRegistry,
        tell_routers: Callable[[], Awaitable[object]],
        can_change: bool,
    ) -> None:
        self._platform = platform
        self._follower = follower
        self._adapters = adapters
        self._tell_routers = tell_routers
        self._can_change = can_change
        self._sources = Sources(settings)

    async def describe(self) -> list[dict[str, Any]]:
        """Return every entry of `GET /models`."""
        await self._follower.step()
        return list(self._follower.describe())

    async def load(self, given: dict[str, Any], kind: str | None, trusted: bool) -> dict[str, Any]:
        """Load the model that a config entry describes, and return its entry of `GET /models`."""
        self._check_changeable()
        try:
            settings = await asyncio.to_thread(self._read, given, kind, trusted)
        except (ValueError, OSError) as error:
            raise InvalidRequest(f"The model was not loaded: {error}") from None
        await self._load(settings, from_config=False)
        described = self._follower.describe()
        return next(each for each in described if each["id"] == settings.name)

    async def unload(self, name: str) -> None:
        """Remove a model, or give up loading it. Its running requests finish."""
        self._check_changeable()
        await self._follower.change(partial(_retire, name))
        await self._tell_routers()

    def check_update(self, folder: str, trusted: bool) -> None:
        """Raise `Forbidden` unless a weight update may read this folder."""
        self._sources.check_update(folder, trusted)

    async def apply_config(self, served: Sequence[Served]) -> list[str]:
        """Make the config's models those of `served`, and return a line for each change."""
        await self._follower.step()
        serving = {entry.name: entry for entry in self._follower.table.with_role(Role.SERVING)}
        wanted = {settings.name for settings in served}
        lines = []
        for name, entry in serving.items():
            if entry.config_digest and name not in wanted:
                await self.unload(name)
                lines.append(f"unloaded {name}")
        for settings in served:
            old = serving.get(settings.name)
            if old and old.config_digest == self._platform.config_digest(settings):
                continue
            try:
                await self._load(settings, from_config=True)
                lines.append(f"{'replaced' if old else 'added'} {settings.name}")
            except RequestError as error:
                lines.append(f"error: {error}")
        return lines

    def _check_changeable(self) -> None:
        if not self._can_change:
            raise Forbidden("Models cannot be changed in Serve's local testing mode.")

    def _read(self, given: dict[str, Any], kind: str | None, trusted: bool) -> Served:
        """Validate a config entry. Nothing that it names is opened before that is found allowed."""
        if kind is None:
            kind = self._kind_of(given, trusted)
        settings: Served
        if kind == "encoder":
            settings = parse(EncoderSettings, given)
        else:
            settings = parse(ModelSettings, given)
        self._sources.check(settings, trusted)
        return settings

    def _kind_of(self, given: dict[str, Any], trusted: bool) -> str:
        """Tell an encoder from a generating model, by the entry's keys or else by its files."""
        if given.keys() - EncoderSettings.model_fields.keys():
            is_encoder = False
        elif given.keys() - ModelSettings.model_fields.keys():
            is_encoder = True
        else:
            settings = parse(EncoderSettings, given)
            self._sources.check(settings, trusted)
            is_encoder = _encodes(Checkpoint.of(settings, weights=False))
        return "encoder" if is_encoder else "model"

    async def _load(self, settings: Served, from_config: bool) -> None:
        follower = self._follower
        others = follower.table.with_role(Role.SERVING)
        try:
            entry = await asyncio.to_thread(self._platform.prepare, settings, others)
            await self._check_hides_no_adapter(entry, others)
            capacity = await asyncio.to_thread(self._platform.capacity)
            if from_config:
                entry.config_digest = self._platform.config_digest(settings)
            await follower.change(partial(_add, entry, capacity))
            try:  # An adapter may have been loaded since the first check.
                await self._check_hides_no_adapter(entry, others)
            except ConfigError as error:
                await follower.change(partial(_fail, entry.id, str(error)))
                raise
        except (ValueError, OSError) as error:
            raise InvalidRequest(f"{settings.name} was not loaded: {error}") from None
        while (now := follower.table.get(entry.id)) and now.role == Role.LOADING:
            await asyncio.sleep(CHANGING_POLL_S)
        if reason := follower.table.failures.get(entry.id):
            raise InvalidRequest(f"{settings.name} was not loaded: {reason}")
        await asyncio.gather(follower.catch_up(), self._tell_routers())
        if follower.table.named(settings.name) is None:
            raise Conflict(f"{settings.name} was unloaded while it was loading.")
        logger.info("Loaded %s.", settings.name)

    async def _check_hides_no_adapter(self, entry: Entry, serving: Sequence[Entry]) -> None:
        """Refuse a name of an adapter that was loaded while serving, which the table does not list.

        Requests for that adapter would otherwise be answered by the new model.
        """
        listed = {name for other in serving for name in other.names}
        for name in entry.names:
            if name not in listed and await self._adapters.find(name):
                raise ConfigError(f"{name!r} is the name of a loaded adapter; unload that first")


def _add(entry: Entry, capacity: Resources, table: Table) -> None:
    """Add an entry that is to be loaded, unless its names are taken or it could never fit."""
    if table.named(entry.name, Role.LOADING):
        raise Conflict(f"{entry.name} is being loaded already; wait for that, or unload it.")
    others = [
        each for each in table.with_role(Role.SERVING, Role.LOADING) if each.name != entry.name
    ]
    for other in others:
        for name in set(other.names).intersection(entry.names):
            raise ConfigError(f"{name!r} is one of the names of {other.name} already")
    latest = {each.name: each for each in sorted(others, key=lambda each: each.added_at)}
    planning.check_room([entry, *latest.values()], capacity)
    entry.added_at = time.time()
    # A config that gains an on-demand model leaves it asleep, as it would at the start.
    stays_asleep = entry.config_digest and entry.on_demand and not table.named(entry.name)
    entry.role = Role.SERVING if stays_asleep else Role.LOADING
    table.entries.append(entry)


def _fail(entry_id: str, reason: str, table: Table) -> None:
    if entry := table.get(entry_id):
        table.fail(entry, reason)


def _retire(name: str, table: Table) -> None:
    serving = table.named(name)
    loading = table.named(name, Role.LOADING)
    if not (serving or loading):
        names = ", ".join(entry.name for entry in table.with_role(Role.SERVING)) or "none"
        raise NotFound(f"model is {shown(name)}, but the served names are: {names}.", "model")
    if serving:
        serving.role = Role.RETIRED
    if loading:
        table.fail(loading, "it was unloaded while it was loading")


def _encodes(checkpoint: Checkpoint) -> bool:
    """Guess from a checkpoint's small files, since a router has no torch to ask the families."""
    if isinstance(checkpoint, GgufCheckpoint):
        return False
    architectures = checkpoint.raw_config.get("architectures") or ["ForCausalLM"]
    generates = any(str(name).endswith(_GENERATING_ARCHITECTURES) for name in architectures)
    return (checkpoint.folder / "modules.json").is_file() or not generates
