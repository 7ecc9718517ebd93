"""A job's output file, which is also the record of what is done."""

import fcntl
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

_OPENING = b'{"id": "batch_req_'


class OutputFile:
    """The open output file. It is locked, so that only one job appends to it."""

    def __init__(self, path: Path, mark_done: Callable[[dict[str, Any]], bool]) -> None:
        """Pass the rows of an earlier run to `mark_done`, and drop one that is half written."""
        self.rows = 0
        self.errors = 0
        self._file = path.open("ab+")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._resume(path, mark_done)
        except BlockingIOError:
            self.close()
            raise ValueError(f"another job is writing {path}") from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def add(self, row: dict[str, Any]) -> None:
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()
        self._count(row)

    def _resume(self, path: Path, mark_done: Callable[[dict[str, Any]], bool]) -> None:
        self._file.seek(0)
        complete_bytes = 0
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)]):
                self._file.truncate(complete_bytes)
                return
            row = _row(line)
            if not (row and mark_done(row)):
                raise ValueError(
                    f"line {number} of {path} answers no line of this input; delete it, or name "
                    "another output"
                )
            complete_bytes += len(line)
            self._count(row)

    def _count(self, row: dict[str, Any]) -> None:
        self.rows += 1
        if row.get("error"):
            self.errors += 1


def _row(line: bytes) -> dict[str, Any] | None:
    try:
        return json.loads(line) if line.startswith(_OPENING) else None
    except ValueError:
        return None
