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
from .plan import JobPlan, ModelGroup
from .results import OutputFile
from .sources import AnswerSource, ModelChanged

Connect = Callable[[ModelGroup], AbstractAsyncContextManager[httpx.AsyncClient]]

PATIENCE_S = 60  # How long to retry a server that cannot be reached or has no worker.
_RETRY_S = 1
_PIPED_PROGRESS_S = 10


class NoModel(Exception):
    """Raised by a `Connect` that cannot serve a group's model.

    The group's lines get error rows, unless some already have answers; then the job stops.
    """


class Stopped(OSError):
    """No line can be answered now, so the job stops without writing error rows."""


def run_job(source: Path, target: Path, connect: Connect, concurrency: int) -> OutputFile:
    """Answer each line of `source` that has no row in `target` yet, `concurrency` at a time."""
    with closing(JobPlan(source)) as plan, closing(OutputFile(target, plan.mark_done)) as results:
        interval_s = 0.2 if sys.stderr.isatty() else _PIPED_PROGRESS_S
        with tqdm(
            total=plan.size, initial=results.rows, unit="line", mininterval=interval_s
        ) as bar:

            def write(row: dict[str, Any]) -> None:
                results.add(row)
                bar.update()

            def run(groups: list[ModelGroup]) -> None:
                for group in groups:
                    asyncio.run(_GroupRun(plan, group, write).run(connect(group), concurrency))

            # Groups with earlier answers go first. If their model has changed, the job is then
            # refused before it adds any other row.
            run(plan.groups(answered=True))
            for row in plan.bad_rows():
                write(row)
            run(plan.groups(answered=False))
    return results


class _GroupRun:
    """Answers one group's lines, as long as the model is the one that gave its earlier answers.

    Models are compared for each url, since lines that name none get each route's own default.
    """

    def __init__(
        self, plan: JobPlan, group: ModelGroup, write: Callable[[dict[str, Any]], None]
    ) -> None:
        self._plan = plan
        self._group = group
        self._write = write
        self._sources: dict[str, set[AnswerSource]] = defaultdict(set)
        self._answered: dict[str, BatchRequest] = {}  # a line that has an answer, by url
        for source, request in plan.answered(group):
            self._sources[request.url].add(source)
            self._answered[request.url] = request

    async def run(
        self, connection: AbstractAsyncContextManager[httpx.AsyncClient], concurrency: int
    ) -> None:
        try:
            async with connection as client:
                await self._check_model(client)
                await self._answer_the_rest(client, concurrency)
        except NoModel as error:
            if self._answered:
                self._model_is_gone(str(error))
            for id, request in self._plan.unanswered(self._group):
                self._write(error_row(id, request.custom_id, "model_not_found", str(error)))

    async def _check_model(self, client: httpx.AsyncClient) -> None:
        """Check that each url is still answered by the model that gave its earlier answers.

        The url's next unanswered line is sent first, and its row names the model. If there is no
        such line, or its row names no model, a line that already has an answer is sent again.
        """
        new_rows = []
        for url, answered in self._answered.items():
            if line := next(self._plan.unanswered(self._group, url), None):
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

    async def _answer_the_rest(self, client: httpx.AsyncClient, concurrency: int) -> None:
        unanswered = self._plan.unanswered(self._group)

        async def answer_lines() -> None:
            for id, request in unanswered:
                row = await _answer(client, id, request)
                self._check_row(request.url, row)
                self._write(row)

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(concurrency):
                    tasks.create_task(answer_lines())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def _check_row(self, url: str, row: dict[str, Any]) -> bool:
        """Return whether the row shows its model. Raises `ModelChanged` if that has changed."""
        if source := AnswerSource.of(row):
            for earlier in self._sources[url]:
                earlier.check_continued_by(source)
            self._sources[url].add(source)
        return source is not None

    def _model_is_gone(self, message: str) -> None:
        """Refuse the job, unless the missing model has already answered all its lines."""
        if self._plan.has_lines_left(self._group):
            name = min(source.name for each in self._sources.values() for source in each)
            raise ModelChanged(
                f"the output has answers from {name!r}, but a line that it answered now fails: "
                + message.rstrip(".")
            )


async def _answer(client: httpx.AsyncClient, id: str, request: BatchRequest) -> dict[str, Any]:
    """Send one line and return its row, retrying while the server is busy or briefly away."""
    content = json.dumps(request.body)
    failing_since = None
    while True:
        try:
            response = await client.post(request.url, content=content)
            status = response.status_code
            problem = f"answers {status}"
            is_final = response.headers.get("x-should-retry") == "false"
        except httpx.TransportError as error:
            status = 503
            problem = f"cannot be reached: {error or type(error).__name__}"
            is_final = False
        if status in (401, 403):
            said = _row(id, request, response)["error"]["message"]
            raise Stopped(f"{client.base_url} {problem} ({said}); check --url and --api-key")
        if is_final or status not in (429, 502, 503, 504):
            return _row(id, request, response)
        if status == 429:  # a busy server is waited for without limit
            failing_since = None
        elif failing_since is None:
            failing_since = time.monotonic()
        if failing_since and time.monotonic() - failing_since > PATIENCE_S:
            # A server that is ready but keeps failing this line has a problem with the line itself.
            if await _is_ready(client):
                return error_row(id, request.custom_id, "server_error", f"The server {problem}.")
            raise Stopped(f"{client.base_url} {problem}; run the job again to resume it")
        await asyncio.sleep(_RETRY_S)


async def _is_ready(client: httpx.AsyncClient) -> bool:
    try:
        return (await client.get("/ready")).is_success
    except httpx.TransportError:
        return False


def _row(id: str, request: BatchRequest, response: httpx.Response) -> dict[str, Any]:
    try:
        return answer_row(
            id, request.custom_id, response.status_code, response.headers, response.json()
        )
    except (ValueError, LookupError, TypeError, AttributeError):  # such as a proxy's page
        message = f"The server answered {response.status_code}: {response.text[:200]}"
        return error_row(id, request.custom_id, "server_error", message)
