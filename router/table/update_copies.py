"""Deletes the copies of a model's weight updates once that model has left the table.

A worker deletes a copy when it moves to the next update. It cannot delete the last one, which the
workers that start later need, and a sleeping model has no worker at all.
"""

import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ray.exceptions import RayError

from ...workers.common.update_files import delete_copies, new_update_id
from .. import cluster
from .entries import Entry

if TYPE_CHECKING:
    from ..frontend.lora.table import Store

logger = logging.getLogger(__name__)

NAME = "update copies"  # of the list in Ray's store


class UpdateCopies:
    """Lists the models that may have copies, in a store that all routers share. Calls block."""

    def __init__(self, store: "Store") -> None:
        self._store = store

    def begin_update(self, entry_key: str, folder: str | None) -> str:
        """List a model, before any worker writes a file for it, and return the update's id."""
        self._store.put(entry_key, (folder or "").encode(), False)
        return new_update_id(entry_key)

    def folders(self) -> dict[str, str]:
        """Return each listed model's `weight_updates.folder`, by its entry's key."""
        stored = {key: self._store.get(key) for key in self._store.names()}
        return {key: folder.decode() for key, folder in stored.items() if folder is not None}

    def delete_others(self, read_kept: Callable[[], Iterable[Entry]]) -> None:
        """Delete the copies of all models but those that `read_kept` returns, on every node.

        It is called after the list is read, so a listed model that it lacks is gone and not new.
        """
        if not (folders := self.folders()):
            return
        for key in folders.keys() - {entry.key for entry in read_kept()}:
            try:
                cluster.run_on_every_node(delete_copies, folders[key], key)
            except RayError as error:
                logger.warning("A node may still have the weight updates %s-*: %s", key, error)
            self._store.delete(key)
