"""Tracks which lines of a job are left, and orders them so that prefixes are shared."""

import json
import sqlite3
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from .lines import ENCODING_ROUTES, BadLine, BatchRequest, error_row
from .sources import AnswerSource

# `name` is a line's custom_id, `source` is the model that answered it, `problem` says why it is
# invalid, `number` is its line number, and `prefix` is its `BatchRequest.prefix_key`.
_TABLE = """
CREATE TABLE lines (
    id TEXT PRIMARY KEY, digest TEXT, name BLOB UNIQUE, done INT DEFAULT 0, source TEXT,
    model TEXT, encodes INT, url TEXT, problem TEXT, number INT, prefix BLOB, line BLOB
);
CREATE INDEX repeats ON lines (digest);
"""


class ModelGroup(NamedTuple):
    """The lines that one model answers."""

    model: str  # empty if they name none
    encodes: bool  # whether they go to an encoder's route, such as /v1/embeddings


class JobPlan:
    """The job's lines, in a temporary SQLite table so that a large job needs little memory.

    A line's id comes from its text, so a job can be resumed with lines added or moved.
    """

    def __init__(self, file: Path) -> None:
        self._db = sqlite3.connect("")  # a temporary file, which no exit leaves behind
        self._db.executescript(_TABLE)
        first = last = ""  # the first and last characters that are not white space
        with file.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                if number == 1 and "\0" in line:
                    raise ValueError(f"{file} is UTF-16 or not text; save it as UTF-8")
                if line := line.strip():
                    first = first or line[0]
                    last = line[-1]
                    self._add(number, line.encode(errors="surrogateescape"))
        if (first, last) == ("[", "]"):
            raise ValueError(
                f"{file} is one JSON array, but a batch has one JSON object on each line; "
                "`jq -c '.[]'` converts it"
            )
        self._db.execute("CREATE INDEX turns ON lines (model, encodes, prefix)")
        self.size: int = self._db.execute("SELECT count(*) FROM lines").fetchone()[0]
        if not self.size:
            raise ValueError(f"{file} holds no request")

    def close(self) -> None:
        self._db.close()

    def mark_done(self, row: dict[str, Any]) -> bool:
        """Record a row of the output, and return whether the job has such a line."""
        source = AnswerSource.of(row)
        query = "UPDATE lines SET done = 1, source = ? WHERE id = ?"
        return self._db.execute(query, [source and json.dumps(source), row["id"]]).rowcount > 0

    def bad_rows(self) -> Iterator[dict[str, Any]]:
        """Yield an error row for each invalid line that has none yet."""
        query = "SELECT id, number, problem, line FROM lines WHERE problem NOTNULL AND NOT done"
        for id, number, problem, line in self._db.execute(query):
            yield error_row(id, _custom_id(line), "invalid_line", f"Line {number} {problem}.")

    def groups(self, answered: bool) -> list[ModelGroup]:
        """Return the groups that have earlier answers, or else those that are still to begin.

        With `answered`, the groups that are finished come first. Without it, only groups that have
        no answers and still have lines left are returned.
        """
        query = """
            SELECT model, encodes FROM lines WHERE problem ISNULL AND (source NOTNULL OR NOT done)
            GROUP BY model, encodes HAVING max(source NOTNULL) = ? ORDER BY min(done) DESC
        """
        rows = self._db.execute(query, [answered])
        return [ModelGroup(model, bool(encodes)) for model, encodes in rows]

    def has_lines_left(self, group: ModelGroup) -> bool:
        return next(self.unanswered(group), None) is not None

    def unanswered(
        self, group: ModelGroup, url: str | None = None
    ) -> Iterator[tuple[str, BatchRequest]]:
        """Yield the id and request of each of the group's lines that has no row yet."""
        query = """
            SELECT id, line FROM lines
            WHERE model = ? AND encodes = ? AND url = coalesce(?, url) AND NOT done ORDER BY prefix
        """
        for id, line in self._db.execute(query, [*group, url]):
            yield id, BatchRequest.read(line)

    def answered(self, group: ModelGroup) -> list[tuple[AnswerSource, BatchRequest]]:
        """Return each model that has answered each url, with the shortest line it answered."""
        query = """
            SELECT source, line, min(length(line)) FROM lines
            WHERE model = ? AND encodes = ? AND source NOTNULL GROUP BY url, source
        """
        rows = self._db.execute(query, group)
        return [
            (AnswerSource(*json.loads(source)), BatchRequest.read(line)) for source, line, _ in rows
        ]

    def _add(self, number: int, line: bytes) -> None:
        digest = sha256(line).hexdigest()[:24]
        [repeats] = self._db.execute("SELECT count(*) FROM lines WHERE digest = ?", [digest])
        row = {"id": f"batch_req_{digest}_{repeats[0]}", "digest": digest, "number": number}
        try:
            self._insert(row | {"line": line} | self._described(BatchRequest.read(line)))
        except BadLine as problem:
            self._insert(row | {"line": line, "problem": str(problem)})

    def _described(self, request: BatchRequest) -> dict[str, Any]:
        """Return a valid line's columns, or raise `BadLine` if its custom_id is taken."""
        name = request.custom_id.encode(errors="surrogatepass")
        for (first,) in self._db.execute("SELECT number FROM lines WHERE name = ?", [name]):
            raise BadLine(f"repeats the custom_id of line {first}")
        encodes = request.url in ENCODING_ROUTES
        prefix = b"" if encodes else request.prefix_key()
        group = {"model": request.model, "encodes": encodes}
        return group | {"name": name, "url": request.url, "prefix": prefix}

    def _insert(self, row: dict[str, Any]) -> None:
        values = ", ".join(f":{name}" for name in row)
        self._db.execute(f"INSERT INTO lines ({', '.join(row)}) VALUES ({values})", row)


def _custom_id(line: bytes) -> str | None:
    try:
        return BatchRequest.read(line).custom_id
    except BadLine as problem:
        return problem.custom_id
