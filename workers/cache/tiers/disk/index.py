"""The list of a folder's entries, in SQLite, for all the processes that share it.

A row is added before its file is written, and removed after its file. So whenever a process is
killed, every file has a row, and counts towards the folder's size.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...pool import Page

BUSY_TIMEOUT_S = 2.0
_JOURNAL_ROWS = 1 << 14  # a process that has missed more changes than these reads all entries
_RANK_S = 1e-6  # pages that are used together are this far apart in time
_EVICTED_TOGETHER = 64

_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = FAST;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (
    id INTEGER PRIMARY KEY, space BLOB, hash BLOB, part INTEGER, tenant TEXT, cost INTEGER,
    written REAL, used REAL, whole INTEGER DEFAULT 0, UNIQUE (space, hash, part));
CREATE INDEX IF NOT EXISTS by_use ON entries (tenant, used) WHERE whole;
CREATE INDEX IF NOT EXISTS by_age ON entries (written) WHERE whole;
CREATE INDEX IF NOT EXISTS unfinished ON entries (id) WHERE NOT whole;
CREATE TABLE IF NOT EXISTS tenants (tenant TEXT PRIMARY KEY, cost INTEGER);
CREATE TABLE IF NOT EXISTS spaces (space BLOB PRIMARY KEY);
CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value);
CREATE TABLE IF NOT EXISTS journal (
    id INTEGER PRIMARY KEY, space BLOB, hash BLOB, part INTEGER, stored INTEGER);
CREATE TRIGGER IF NOT EXISTS reserved AFTER INSERT ON entries BEGIN
    INSERT INTO tenants VALUES (new.tenant, new.cost)
        ON CONFLICT (tenant) DO UPDATE SET cost = cost + new.cost;
END;
CREATE TRIGGER IF NOT EXISTS published AFTER UPDATE OF whole ON entries BEGIN
    INSERT INTO journal VALUES (NULL, new.space, new.hash, new.part, 1);
END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON entries BEGIN
    UPDATE tenants SET cost = cost - old.cost WHERE tenant = old.tenant;
    DELETE FROM tenants WHERE tenant = old.tenant AND cost = 0;
    INSERT INTO journal VALUES (NULL, old.space, old.hash, old.part, 0);
END;
CREATE TRIGGER IF NOT EXISTS trimmed AFTER INSERT ON journal BEGIN
    DELETE FROM journal WHERE id <= new.id - {_JOURNAL_ROWS};
END;
COMMIT;
"""
_PAGE = "space = ? AND hash = ? AND part = ?"
# A process lists its space when it opens the folder. Releases before 0.3.0 did not, and no later
# one has any of their identities, so none can use their entries.
_OBSOLETE = "space NOT IN (SELECT space FROM spaces)"
_STALEST_TENANT = """
SELECT tenant FROM (
    SELECT tenant, cost, (SELECT min(used) FROM entries WHERE whole AND tenant = t.tenant) AS used
    FROM tenants AS t)
WHERE used NOT NULL ORDER BY max(? - used, 1e-3) * cost DESC LIMIT 1
"""


class Index:
    """For one thread at a time. A `space` is the digest of a worker's identity."""

    def __init__(
        self, path: Path, space: bytes, remove_file: Callable[[bytes, Page, bool], None]
    ) -> None:
        self.evictions = 0
        self._space, self._remove_file = space, remove_file
        self._seen: int | None = None  # the last row of the journal that it has told of
        self._db = sqlite3.connect(
            path, BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
        )
        try:
            self._db.executescript(_SCHEMA)
            self._db.execute("INSERT OR IGNORE INTO spaces VALUES (?)", [space])
            query = f"SELECT space FROM (SELECT DISTINCT space FROM entries) WHERE {_OBSOLETE}"
            self._obsolete_spaces = [each for (each,) in self._db.execute(query)]
        except sqlite3.Error:
            self.close()
            raise

    def close(self) -> None:
        self._db.close()

    def cost(self) -> int:
        return int(self._db.execute("SELECT total(cost) FROM tenants").fetchone()[0])

    def saved_limit(self) -> int | None:
        """The size that the folder was last given, in bytes."""
        row = self._db.execute("SELECT value FROM settings WHERE name = 'limit'").fetchone()
        return int(row[0]) if row else None

    def save_limit(self, limit: int) -> None:
        self._db.execute("INSERT OR REPLACE INTO settings VALUES ('limit', ?)", [float(limit)])

    def changes(self) -> tuple[bool, list[tuple[Page, bool]]]:
        """Those since the last call, or else all pages, and whether it is the latter."""
        with self._transaction("DEFERRED"):
            first, last = self._db.execute(
                "SELECT (SELECT min(id) FROM journal), (SELECT max(id) FROM journal)"
            ).fetchone()
            if afresh := self._seen is None or self._seen + 1 < (first or 0):
                query = "SELECT hash, part, 1 FROM entries WHERE space = ? AND whole"
                rows = self._db.execute(query, [self._space])
            else:
                query = "SELECT hash, part, stored FROM journal WHERE space = ? AND id > ?"
                query += " ORDER BY id"
                rows = self._db.execute(query, [self._space, self._seen])
            changes = [
                ((key, group), bool(stored))
                for key, group, stored in rows
                if isinstance(key, bytes) and isinstance(group, int)  # SQLite checks no types
            ]
        self._seen = last or 0
        return afresh, changes

    def reserve(
        self, pages: Sequence[Page], tenants: Sequence[str], cost: int, limit: int, now_s: float
    ) -> list[Page]:
        """Make room, and return the pages that the caller should write and then `publish`."""
        with self._transaction():
            query = f"SELECT 1 FROM entries WHERE {_PAGE}"
            new = [
                (page, tenant)
                for page, tenant in zip(pages, tenants, strict=True)
                if not self._db.execute(query, [self._space, *page]).fetchone()
            ][: limit // cost]
            excess = self._evict(limit - len(new) * cost, now_s)
            del new[max(0, len(new) + -excess // cost) :]
            self._db.executemany(
                "INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 0)",
                [
                    (self._space, *page, tenant, cost, now_s, now_s - rank * _RANK_S)
                    for rank, (page, tenant) in enumerate(new)
                ],
            )
        return [page for page, _ in new]

    def publish(self, pages: Iterable[Page]) -> None:
        with self._transaction():
            query = f"UPDATE entries SET whole = 1 WHERE {_PAGE}"
            self._db.executemany(query, [(self._space, *page) for page in pages])

    def touch(self, pages: Sequence[Page], now_s: float) -> None:
        rows = [(now_s - rank * _RANK_S, self._space, *page) for rank, page in enumerate(pages)]
        with self._transaction():
            self._db.executemany(f"UPDATE entries SET used = ? WHERE {_PAGE}", rows)

    def remove(self, pages: Iterable[Page], whole: bool) -> None:
        with self._transaction():
            for page in pages:
                self._remove(f"{_PAGE} AND whole = ?", self._space, *page, whole)

    def shrink(self, limit: int, now_s: float) -> None:
        if self.cost() > limit:
            with self._transaction():
                self._evict(limit, now_s)

    def expire(self, oldest_s: float) -> None:
        self._remove_all("whole AND written < ?", oldest_s)

    def clear(self, tenant: str | None) -> None:
        """Of every identity, or those of an earlier version or model would stay."""
        self._remove_all("whole AND tenant = coalesce(?, tenant)", tenant)

    def has_unfinished(self) -> bool:
        return self._any("NOT whole")

    def remove_unfinished(self) -> None:
        """Call only while nobody is writing."""
        self._remove_all("NOT whole")

    def _evict(self, limit: int, now_s: float) -> int:
        """Obsolete entries first, then from the tenant with the greatest `bytes x idle time`.

        Return what is still too much.
        """
        while self._obsolete_spaces and (excess := self.cost() - limit) > 0:
            obsolete = f"space = ? AND whole AND {_OBSOLETE} LIMIT {_EVICTED_TOGETHER}"
            removed = self._remove(obsolete, self._obsolete_spaces[-1], enough=excess)
            self.evictions += removed
            if not removed:
                self._obsolete_spaces.pop()
        while (excess := self.cost() - limit) > 0:
            if not (stalest := self._db.execute(_STALEST_TENANT, [now_s]).fetchone()):
                return excess
            oldest = f"whole AND tenant = ? ORDER BY used LIMIT {_EVICTED_TOGETHER}"
            self.evictions += self._remove(oldest, *stalest, enough=excess)
        return 0

    def _remove_all(self, condition: str, *values: object) -> None:
        while self._any(condition, *values):  # in pieces, so that others may write meanwhile
            with self._transaction():
                self._remove(f"{condition} LIMIT 1024", *values)

    def _remove(self, condition: str, *values: object, enough: float = float("inf")) -> int:
        query = f"SELECT id, space, hash, part, cost, whole FROM entries WHERE {condition}"
        ids = []
        for id, space, key, group, cost, whole in self._db.execute(query, values).fetchall():
            self._remove_file(space, (key, group), whole)
            ids.append((id,))
            if (enough := enough - cost) <= 0:
                break
        self._db.executemany("DELETE FROM entries WHERE id = ?", ids)
        return len(ids)

    def _any(self, condition: str, *values: object) -> bool:
        query = f"SELECT 1 FROM entries WHERE {condition} LIMIT 1"
        return bool(self._db.execute(query, values).fetchall())

    @contextmanager
    def _transaction(self, mode: str = "IMMEDIATE") -> Iterator[None]:
        self._db.execute(f"BEGIN {mode}")
        with self._db:
            yield
