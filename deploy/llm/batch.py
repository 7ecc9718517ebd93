"""Runs a call's items on a private event loop, so that `LLM` works inside a notebook's loop."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from threading import Thread
from typing import Any, TypeVar

from tqdm.auto import tqdm

from ...workers.common.protocol.errors import InvalidRequest, RequestError

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = bool | Callable[..., tqdm]


class BatchRunner:
    """Runs coroutines for a blocking caller, on an event loop in a background thread."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="llm", daemon=True)
        self._thread.start()

    def map(
        self,
        work: Callable[[Item], Awaitable[Result]],
        items: Sequence[Item],
        concurrency: int,
        progress: Progress = False,
        priorities: Sequence[int] = (),
    ) -> list[Result]:
        """Run `work` on every item, and return the results in the items' order.

        At most `concurrency` run at a time, lowest priority first. A failure or Ctrl-C cancels the
        rest.
        """
        order = sorted(range(len(items)), key=priorities.__getitem__ if priorities else None)
        make_bar = progress if callable(progress) else tqdm
        with make_bar(total=len(items), desc="Processed prompts", disable=not progress) as bar:
            return self._run(
                _map(work, [(index, items[index]) for index in order], concurrency, bar)
            )

    def close(self) -> None:
        self._run(_cancel_others())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work: Coroutine[Any, Any, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()


async def _map(
    work: Callable[[Item], Awaitable[Result]],
    items: list[tuple[int, Item]],
    concurrency: int,
    bar: tqdm,
) -> list[Result]:
    results: dict[int, Result] = {}
    unstarted = iter(items)

    async def run_items() -> None:
        for index, item in unstarted:
            try:
                results[index] = await work(item)
            except RequestError as error:
                kind = ValueError if isinstance(error, InvalidRequest) else RuntimeError
                raise kind(f"Item {index}: {error}" if len(items) > 1 else str(error)) from None
            bar.update()

    tasks = [asyncio.create_task(run_items()) for _ in range(min(concurrency, len(items)))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return [results[index] for index in range(len(items))]


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_default_executor()
