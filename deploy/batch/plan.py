"""What is left of a job, in the order that shares prefixes. It is kept on disk, not in memory."""

import json
import sqlite3
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from .lines import ENCODING_ROUTES, BadLine, BatchRequest, error_row
from .sources import Source

_TABLE = """
CREATE TABLE lines (
    id TEXT PRIMARY KEY, digest TEXT, name BLOB UNIQUE, done INT DEFAULT 0, source TEXT,
    model TEXT, encodes INT, url TEXT, problem TEXT, number INT, prefix BLOB, line BLOB
);
CREATE INDEX repeats ON lines (digest);
"""


class PrefixGroup(NamedTuple):
    """The lines that one model answers."""

    model: str  # empty if they name none
    encodes: bool


class JobPlan:
    """A line's id comes from its text, so a job may be resumed with lines added or moved."""

    def __init__(self, file: Path) -> None:
        self._db = sqlite3.connect("")  # a temporary file, which no exit leaves behind
        self._db.executescript(_TABLE)
        with file.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                if number == 1 and "\0" in line:
                    raise ValueError(f"{file} is UTF-16 or not text; save it as UTF-8")
                if line := line.strip():
                    self._add(number, line.encode(errors="surrogateescape"))
        self._db.execute("CREATE INDEX turns ON lines (model, encodes, prefix)")
        self.size: int = self._db.execute("SELECT count(*) FROM lines").fetchone()[0]
        if not self.size:
            raise ValueError(f"{file} holds no request")

    def close(self) -> None:
        self._db.close()

    def mark_done(self, row: dict[str, Any]) -> bool:
        """Notes a row of the output. Returns whether the job has such a line."""
        source = Source.of(row)
        query = "UPDATE lines SET done = 1, source = ? WHERE id = ?"
        return self._db.execute(query, [source and json.dumps(source), row["id"]]).rowcount > 0

    def bad_rows(self) -> Iterator[dict[str, Any]]:
        query = "SELECT id, number, problem, line FROM lines WHERE problem NOTNULL AND NOT done"
        for id, number, problem, line in self._db.execute(query):
            yield error_row(id, _custom_id(line), "invalid_line", f"Line {number} {problem}.")

    def groups(self, answered: bool) -> list[PrefixGroup]:
        """Those with earlier answers, finished ones first; or else the others with lines left."""
        query = """
            SELECT model, encodes FROM lines WHERE problem ISNULL AND (source NOTNULL OR NOT done)
            GROUP BY model, encodes HAVING max(source NOTNULL) = ? ORDER BY min(done) DESC
        """
        found = self._db.execute(query, [answered])
        return [PrefixGroup(model, bool(encodes)) for model, encodes in found]

    def has_lines_left(self, group: PrefixGroup) -> bool:
        return next(self.calls(group), None) is not None

    def calls(
        self, group: PrefixGroup, url: str | None = None
    ) -> Iterator[tuple[str, BatchRequest]]:
        """The lines that have no row yet."""
        query = """
            SELECT id, line FROM lines
            WHERE model = ? AND encodes = ? AND url = coalesce(?, url) AND NOT done ORDER BY prefix
        """
        for id, line in self._db.execute(query, [*group, url]):
            yield id, BatchRequest.read(line)

    def answered(self, group: PrefixGroup) -> list[tuple[Source, BatchRequest]]:
        """For each url, the models that have answered, each with the shortest line that it did."""
        query = """
            SELECT source, line, min(length(line)) FROM lines
            WHERE model = ? AND encodes = ? AND source NOTNULL GROUP BY url, source
        """
        found = self._db.execute(query, group)
        return [(Source(*json.loads(source)), BatchRequest.read(line)) for source, line, _ in found]

    def _add(self, number: int, line: bytes) -> None:
        digest = sha256(line).hexdigest()[:24]
        [repeats] = self._db.execute("SELECT count(*) FROM lines WHERE digest = ?", [digest])
        row = {"id": f"batch_req_{digest}_{repeats[0]}", "digest": digest, "number": number}
        try:
            self._insert(row | {"line": line} | self._described(BatchRequest.read(line)))
        except BadLine as problem:
            self._insert(row | {"line": line, "problem": str(problem)})

    def _described(self, call: BatchRequest) -> dict[str, Any]:
        name = call.custom_id.encode(errors="surrogatepass")
        for (first,) in self._db.execute("SELECT number FROM lines WHERE name = ?", [name]):
            raise BadLine(f"repeats the custom_id of line {first}")
        encodes = call.url in ENCODING_ROUTES
        prefix = b"" if encodes else call.prefix_key()
        group = {"model": call.model, "encodes": encodes}
        return group | {"name": name, "url": call.url, "prefix": prefix}

    def _insert(self, row: dict[str, Any]) -> None:
        values = ", ".join(f":{name}" for name in row)
        self._db.execute(f"INSERT INTO lines ({', '.join(row)}) VALUES ({values})", row)


def _custom_id(line: bytes) -> str | None:
    try:
        return BatchRequest.read(line).custom_id
    except BadLine as problem:
        return problem.custom_id
