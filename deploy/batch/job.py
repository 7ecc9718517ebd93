"""Runs a job's lines through the HTTP API, whether that is a server's or in this process."""

import asyncio
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, closing
from pathlib import Path
from typing import Any

import httpx
from tqdm import tqdm

from .lines import Call, answer_row, error_row
from .plan import Group, Plan
from .results import Results

Connect = Callable[[Group], AbstractAsyncContextManager[httpx.AsyncClient]]

PATIENCE_S = 60  # with a server that cannot be reached or has no worker
_RETRY_S = 1
_PIPED_PROGRESS_S = 10


class NoModel(Exception):
    """From a `Connect`. The lines of that group get error rows."""


class Stopped(OSError):
    """No line can be answered now, so none gets an error row."""


def run_job(source: Path, target: Path, connect: Connect, lanes: int) -> Results:
    """`lanes` requests at a time."""
    with closing(Plan(source)) as plan, closing(Results(target, plan.mark_done)) as results:
        interval_s = 0.2 if sys.stderr.isatty() else _PIPED_PROGRESS_S
        with tqdm(
            total=plan.size, initial=results.rows, unit="line", mininterval=interval_s
        ) as bar:

            def write(row: dict[str, Any]) -> None:
                results.add(row)
                bar.update()

            for row in plan.bad_rows():
                write(row)
            for group in plan.groups():
                asyncio.run(_run_group(plan.calls(group), connect(group), lanes, write))
    return results


async def _run_group(
    calls: Iterator[tuple[str, Call]],
    connection: AbstractAsyncContextManager[httpx.AsyncClient],
    lanes: int,
    write: Callable[[dict[str, Any]], None],
) -> None:
    async def lane(client: httpx.AsyncClient) -> None:
        for id, call in calls:
            write(await _answer(client, id, call))

    try:
        async with connection as client:
            try:
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(lanes):
                        tasks.create_task(lane(client))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
    except NoModel as error:
        for id, call in calls:
            write(error_row(id, call.custom_id, "model_not_found", str(error)))


async def _answer(client: httpx.AsyncClient, id: str, call: Call) -> dict[str, Any]:
    content, failing_since = json.dumps(call.body), None
    while True:
        try:
            response = await client.post(call.url, content=content)
            status, problem = response.status_code, f"answers {response.status_code}"
        except httpx.TransportError as error:
            status, problem = 503, f"cannot be reached: {error or type(error).__name__}"
        if status in (401, 403):
            raise Stopped(f"{client.base_url} {problem}; check --api-key")
        if status not in (429, 502, 503, 504):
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


def _row(id: str, call: Call, response: httpx.Response) -> dict[str, Any]:
    request_id = response.headers.get("x-request-id", "")
    try:
        return answer_row(id, call.custom_id, response.status_code, request_id, response.json())
    except (ValueError, LookupError, TypeError, AttributeError):  # such as a proxy's page
        message = f"The server answered {response.status_code}: {response.text[:200]}"
        return error_row(id, call.custom_id, "server_error", message)
