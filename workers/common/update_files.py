"""Where a node keeps its copies of weight updates, and how a model's copies are deleted."""

import os
import shutil
from pathlib import Path
from tempfile import gettempdir
from uuid import uuid4

import ray

SESSION_SUBFOLDER = "weight_updates"


def copies_folder(setting: str | None) -> Path:
    """Return this node's folder of copies, given a model's `weight_updates.folder`."""
    if setting:
        return Path(setting).expanduser().absolute()
    if ray.is_initialized():
        session = ray._private.worker.global_worker.node.get_session_dir_path()
        return Path(session, SESSION_SUBFOLDER)
    return Path(gettempdir(), f"prefixserve-weight-updates-{os.getpid()}")


def new_update_id(owner: str) -> str:
    """Return an id for an update of the model `owner`. The id also names the update's copy."""
    return f"{owner}-{uuid4().hex}"


def delete_copies(setting: str | None, owner: str) -> None:
    """Delete this node's copies of one model's updates, including any unfinished ones."""
    for copy in copies_folder(setting).glob(f"{owner}-*"):
        shutil.rmtree(copy, ignore_errors=True)
