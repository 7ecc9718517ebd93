"""Notices when a checkpoint's files change while they are being read."""

import os
from collections.abc import Iterable
from pathlib import Path
from stat import S_ISDIR

Status = os.stat_result | None  # None for a missing file


class FileWatch:
    """Remembers the status of files, and tells later whether any has changed.

    It relies on each file's change time, which every edit or rename sets and no program can
    restore. So it also notices a file that was swapped and then swapped back.
    """

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._files: dict[Path, Status] = {}
        self._parents: dict[Path, Status] = {}  # folders, and links to folders
        self.add(paths)

    def add(self, paths: Iterable[Path]) -> None:
        """Watch these files. Call it before they are read; a file keeps its first status."""
        for path in map(Path.absolute, paths):
            for parent in path.parents:
                if parent not in self._parents:
                    self._parents[parent] = _link_status(parent)
            self._files.setdefault(path, _file_status(path))

    def changed(self) -> Path | None:
        """Return a file that has changed since it was added, or a parent folder that has moved."""
        for path, before in self._files.items():
            if _signature(before) != _signature(_file_status(path)):
                return path
        for path, before in self._parents.items():
            if _has_moved(before, _link_status(path)):
                return path
        return None


def _has_moved(before: Status, after: Status) -> bool:
    if before and after and S_ISDIR(before.st_mode) and before.st_mtime_ns != after.st_mtime_ns:
        return False  # the folder gained or lost an entry, which also sets its change time
    return _signature(before) != _signature(after)


def _signature(status: Status) -> tuple[int, ...] | None:
    return status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _file_status(path: Path) -> Status:
    """Return a file's status. This opens the file, since NFS answers `stat` from its cache."""
    try:
        with path.open("rb", buffering=0) as file:
            return os.fstat(file.fileno())
    except OSError:
        return None


def _link_status(path: Path) -> Status:
    try:
        return path.lstat()
    except OSError:
        return None
