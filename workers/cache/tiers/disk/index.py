"""The list of a folder's entries, in SQLite, for all the processes that share it.

A row is added before its file is written, and removed after its file. So whenever a process is
killed, every file has a row, and counts towards the folder's size.

In `entries`, `space` is the digest of a worker's identity, `part` is the cache group, `cost` is in
bytes, and `whole` is set once the file is complete. Triggers keep each tenant's total in `tenants`,
and record each change in `journal`, from which other processes learn of it.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...pool import Page

BUSY_TIMEOUT_S = 2.0
_JOURNAL_ROWS = 1 << 14  # a process that has missed more changes than these reads all entries
# Each page of a prefix is recorded as used this much earlier than the page before it, so that the
# prefix is evicted from its end.
_RANK_S = 1e-6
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
# An entry is obsolete if its space is not in `spaces`, where each process lists its own when it
# opens the folder. Only releases before 0.3.0 did not, and no later release can use their entries,
# because its workers have other identities.
_OBSOLETE = "space NOT IN (SELECT space FROM spaces)"
# This steps through the index from each space to the next, so it does not read every entry.
_OBSOLETE_SPACES = f"""
WITH RECURSIVE present(space) AS (
    SELECT min(space) FROM entries
    UNION ALL
    SELECT (SELECT min(space) FROM entries WHERE space > present.space)
    FROM present WHERE space NOT NULL)
SELECT space FROM present WHERE space NOT NULL AND {_OBSOLETE}
"""
_STALEST_TENANT = """
SELECT tenant FROM (
    SELECT tenant, cost, (SELECT min(used) FROM entries WHERE whole AND tenant = t.tenant) AS used
    FROM tenants AS t)
WHERE used NOT NULL ORDER BY max(? - used, 1e-3) * cost DESC LIMIT 1
"""


class Index:
    """One process's connection to the index. Only one thread at a time may use it."""

    def __init__(
        self, path: Path, space: bytes, remove_file: Callable[[bytes, Page, bool], None]
    ) -> None:
        self.evictions = 0
        self._space = space
        self._remove_file = remove_file
        self._seen: int | None = None  # the last row of the journal that `changes` has returned
        self._db = sqlite3.connect(
            path, BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
        )
        try:
            self._db.executescript(_SCHEMA)
            self._db.execute("INSERT OR IGNORE INTO spaces VALUES (?)", [space])
        except sqlite3.Error:
            self.close()
            raise

    def close(self) -> None:
        self._db.close()

    def cost(self) -> int:
        """Return the bytes that all entries count for, whatever their space."""
        return int(self._db.execute("SELECT total(cost) FROM tenants").fetchone()[0])

    def saved_limit(self) -> int | None:
        """Return the size that the folder was last given, in bytes."""
        row = self._db.execute("SELECT value FROM settings WHERE name = 'limit'").fetchone()
        return int(row[0]) if row else None

    def save_limit(self, limit: int) -> None:
        self._db.execute("INSERT OR REPLACE INTO settings VALUES ('limit', ?)", [float(limit)])

    def changes(self) -> tuple[bool, list[tuple[Page, bool]]]:
        """Return whether the list is complete, and a list of (page, whether it is stored).

        The list normally has this space's changes since the last call. At the first call, or if the
        journal no longer reaches back that far, it is the complete list of the space's pages.
        """
        with self._transaction("DEFERRED"):
            first, last = self._db.execute(
                "SELECT (SELECT min(id) FROM journal), (SELECT max(id) FROM journal)"
            ).fetchone()
            is_full_list = self._seen is None or self._seen + 1 < (first or 0)
            if is_full_list:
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
        return is_full_list, changes

    def reserve(
        self, pages: Sequence[Page], tenants: Sequence[str], cost: int, limit: int, now_s: float
    ) -> list[Page]:
        """List the new pages as unfinished, and return them for the caller to write and `publish`.

        Each page costs `cost` bytes. Other entries are evicted to keep within `limit`, and the
        last pages are left out if that is not enough.
        """
        with self._transaction():
            query = f"SELECT 1 FROM entries WHERE {_PAGE}"
            new = [
                (page, tenant)
                for page, tenant in zip(pages, tenants, strict=True)
                if not self._db.execute(query, [self._space, *page]).fetchone()
            ][: limit // cost]
            excess = self._evict(limit - len(new) * cost, now_s)
            excess_pages = -(-excess // cost)
            del new[max(0, len(new) - excess_pages) :]
            self._db.executemany(
                "INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 0)",
                [
                    (self._space, *page, tenant, cost, now_s, now_s - rank * _RANK_S)
                    for rank, (page, tenant) in enumerate(new)
                ],
            )
        return [page for page, _ in new]

    def publish(self, pages: Iterable[Page]) -> None:
        """Mark reserved pages as whole, so that every process may read them."""
        with self._transaction():
            query = f"UPDATE entries SET whole = 1 WHERE {_PAGE}"
            self._db.executemany(query, [(self._space, *page) for page in pages])

    def touch(self, pages: Sequence[Page], now_s: float) -> None:
        """Mark pages as just used."""
        rows = [(now_s - rank * _RANK_S, self._space, *page) for rank, page in enumerate(pages)]
        with self._transaction():
            self._db.executemany(f"UPDATE entries SET used = ? WHERE {_PAGE}", rows)

    def remove(self, pages: Iterable[Page], whole: bool) -> None:
        with self._transaction():
            for page in pages:
                self._remove(f"{_PAGE} AND whole = ?", self._space, *page, whole)

    def shrink(self, limit: int, now_s: float) -> None:
        """Evict entries until the folder is within `limit`."""
        if self.cost() > limit:
            with self._transaction():
                self._evict(limit, now_s)

    def shrink_obsolete(self, limit: int) -> None:
        """Evict obsolete entries until the folder is within `limit`, or none is left."""
        if self.cost() > limit and self._db.execute(_OBSOLETE_SPACES).fetchall():
            with self._transaction():
                self._evict_obsolete(limit)

    def expire(self, oldest_s: float) -> None:
        """Remove the entries that were written before `oldest_s`."""
        self._remove_all("whole AND written < ?", oldest_s)

    def clear(self, tenant: str | None) -> None:
        """Remove a tenant's entries, or all, in every space, so that no earlier model's remain."""
        self._remove_all("whole AND tenant = coalesce(?, tenant)", tenant)

    def has_unfinished(self) -> bool:
        return self._any("NOT whole")

    def remove_unfinished(self) -> None:
        """Remove what killed writers have left. Call this only while no process is writing."""
        self._remove_all("NOT whole")

    def _evict(self, limit: int, now_s: float) -> int:
        """Evict down to `limit`, and return by how many bytes the folder is still over it.

        Obsolete entries go first, then those of the tenant with the greatest `bytes x idle time`.
        """
        self._evict_obsolete(limit)
        while (excess := self.cost() - limit) > 0:
            if not (stalest := self._db.execute(_STALEST_TENANT, [now_s]).fetchone()):
                return excess
            oldest = f"whole AND tenant = ? ORDER BY used LIMIT {_EVICTED_TOGETHER}"
            self.evictions += self._remove(oldest, *stalest, enough=excess)
        return 0

    def _evict_obsolete(self, limit: int) -> None:
        for (space,) in self._db.execute(_OBSOLETE_SPACES).fetchall():
            while (excess := self.cost() - limit) > 0:
                condition = f"space = ? AND whole LIMIT {_EVICTED_TOGETHER}"
                removed = self._remove(condition, space, enough=excess)
                if not removed:
                    break
                self.evictions += removed

    def _remove_all(self, condition: str, *values: object) -> None:
        while self._any(condition, *values):  # in pieces, so that others may write meanwhile
            with self._transaction():
                self._remove(f"{condition} LIMIT 1024", *values)

    def _remove(self, condition: str, *values: object, enough: float = float("inf")) -> int:
        """Remove matching entries until `enough` bytes are freed, and return their number."""
        query = f"SELECT id, space, hash, part, cost, whole FROM entries WHERE {condition}"
        ids = []
        for row_id, space, key, group, cost, whole in self._db.execute(query, values).fetchall():
            self._remove_file(space, (key, group), whole)
            ids.append((row_id,))
            enough -= cost
            if enough <= 0:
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
