"""Reads a checkpoint's files, and says which one is at fault."""

import json
from pathlib import Path


class ModelError(ValueError):
    """A model cannot be found, read or run."""


def read_json(path: Path) -> dict:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
