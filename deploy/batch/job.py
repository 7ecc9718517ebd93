"""Runs a job's lines through the HTTP API, whether that is a server's or in this process."""

import asyncio
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, closing
from pathlib import Path
from typing import Any

import httpx
from tqdm import tqdm

from .lines import BatchRequest, answer_row, error_row
from .plan import JobPlan, PrefixGroup
from .results import Results
from .sources import OtherModel, Source

Connect = Callable[[PrefixGroup], AbstractAsyncContextManager[httpx.AsyncClient]]

PATIENCE_S = 60  # with a server that cannot be reached or has no worker
_RETRY_S = 1
_PIPED_PROGRESS_S = 10


class NoModel(Exception):
    """From a `Connect`. The lines of that group get error rows, unless some have answers."""


class Stopped(OSError):
    """No line can be answered now, so none gets an error row."""


def run_job(source: Path, target: Path, connect: Connect, lanes: int) -> Results:
    """`lanes` requests at a time."""
    with closing(JobPlan(source)) as plan, closing(Results(target, plan.mark_done)) as results:
        interval_s = 0.2 if sys.stderr.isatty() else _PIPED_PROGRESS_S
        with tqdm(
            total=plan.size, initial=results.rows, unit="line", mininterval=interval_s
        ) as bar:

            def write(row: dict[str, Any]) -> None:
                results.add(row)
                bar.update()

            def run(groups: list[PrefixGroup]) -> None:
                for group in groups:
                    asyncio.run(_GroupRun(plan, group, write).run(connect(group), lanes))

            run(plan.groups(answered=True))  # first, so that a refused job adds no other row
            for row in plan.bad_rows():
                write(row)
            run(plan.groups(answered=False))
    return results


class _GroupRun:
    """Answers one group's lines, as long as the model is the one that gave its earlier answers.

    Models are compared for each url, since lines that name none get each route's own default.
    """

    def __init__(
        self, plan: JobPlan, group: PrefixGroup, write: Callable[[dict[str, Any]], None]
    ) -> None:
        self._plan, self._group, self._write = plan, group, write
        self._sources: dict[str, set[Source]] = defaultdict(set)
        self._answered: dict[str, BatchRequest] = {}  # a line that has an answer, by url
        for source, call in plan.answered(group):
            self._sources[call.url].add(source)
            self._answered[call.url] = call

    async def run(
        self, connection: AbstractAsyncContextManager[httpx.AsyncClient], lanes: int
    ) -> None:
        try:
            async with connection as client:
                await self._check_model(client)
                await self._answer_the_rest(client, lanes)
        except NoModel as error:
            if self._answered:
                self._model_is_gone(str(error))
            for id, call in self._plan.calls(self._group):
                self._write(error_row(id, call.custom_id, "model_not_found", str(error)))

    async def _check_model(self, client: httpx.AsyncClient) -> None:
        """Learns who answers from the next line, or failing that by repeating an answered one."""
        new_rows = []
        for url, answered in self._answered.items():
            if line := next(self._plan.calls(self._group, url), None):
                row = await _answer(client, *line)
                if self._check_row(url, row):
                    new_rows.append(row)
                    continue
            row = await _answer(client, "", answered)
            if not self._check_row(url, row) and row["error"]:
                self._model_is_gone(row["error"]["message"])
        for row in new_rows:
            self._write(row)
            self._plan.mark_done(row)

    async def _answer_the_rest(self, client: httpx.AsyncClient, lanes: int) -> None:
        calls = self._plan.calls(self._group)

        async def lane() -> None:
            for id, call in calls:
                row = await _answer(client, id, call)
                self._check_row(call.url, row)
                self._write(row)

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(lanes):
                    tasks.create_task(lane())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def _check_row(self, url: str, row: dict[str, Any]) -> bool:
        """Returns whether the row shows its model. Raises `OtherModel` if that has changed."""
        if source := Source.of(row):
            for earlier in self._sources[url]:
                earlier.check_continued_by(source)
            self._sources[url].add(source)
        return source is not None

    def _model_is_gone(self, message: str) -> None:
        """A model that has finished its lines need not be served any more."""
        if self._plan.has_lines_left(self._group):
            name = min(source.name for each in self._sources.values() for source in each)
            raise OtherModel(
                f"the output has answers from {name!r}, but a line that it answered now fails: "
                + message.rstrip(".")
            )


async def _answer(client: httpx.AsyncClient, id: str, call: BatchRequest) -> dict[str, Any]:
    content, failing_since = json.dumps(call.body), None
    while True:
        try:
            response = await client.post(call.url, content=content)
            status, problem = response.status_code, f"answers {response.status_code}"
            is_final = response.headers.get("x-should-retry") == "false"
        except httpx.TransportError as error:
            status, problem = 503, f"cannot be reached: {error or type(error).__name__}"
            is_final = False
        if status in (401, 403):
            said = _row(id, call, response)["error"]["message"]
            raise Stopped(f"{client.base_url} {problem} ({said}); check --url and --api-key")
        if is_final or status not in (429, 502, 503, 504):
            return _row(id, call, response)
        failing_since = None if status == 429 else failing_since or time.monotonic()
        if failing_since and time.monotonic() - failing_since > PATIENCE_S:
            if await _is_ready(client):  # so the fault is this line's
                return error_row(id, call.custom_id, "server_error", f"The server {problem}.")
            raise Stopped(f"{client.base_url} {problem}; run the job again to resume it")
        await asyncio.sleep(_RETRY_S)


async def _is_ready(client: httpx.AsyncClient) -> bool:
    try:
        return (await client.get("/ready")).is_success
    except httpx.TransportError:
        return False


def _row(id: str, call: BatchRequest, response: httpx.Response) -> dict[str, Any]:
    try:
        return answer_row(
            id, call.custom_id, response.status_code, response.headers, response.json()
        )
    except (ValueError, LookupError, TypeError, AttributeError):  # such as a proxy's page
        message = f"The server answered {response.status_code}: {response.text[:200]}"
        return error_row(id, call.custom_id, "server_error", message)
