"""`prefixserve top`: a running server's workers, load and caches, read from its `/metrics`."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

import httpx
import typer
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from ...workers.common.protocol.events import BUILT_IN_TIERS
from ..terminal import inert
from .client import DEFAULT_URL, ApiKey, Failure, Url

WINDOW_S = 10
TIMEOUT_S = 10
BAR_CELLS = 10
DRAFT_POSITIONS = 8  # later ones count only in the total

Labels = frozenset[tuple[str, str]]


@dataclass(frozen=True)
class Reading:
    """One scrape of /metrics: the values of each series, by name and then by labels."""

    time_s: float
    series: dict[str, dict[Labels, float]]

    @classmethod
    def parse(cls, page: str, time_s: float) -> "Reading":
        series: dict[str, dict[Labels, float]] = {}
        for family in text_string_to_metric_families(page):
            for name, labels, value, *_ in family.samples:
                if name.startswith("prefixserve_"):
                    values = series.setdefault(name.removeprefix("prefixserve_"), {})
                    values[frozenset(labels.items())] = value
        if not series:
            raise ValueError("it has none of prefixserve's series")
        return cls(time_s, series)

    def select(self, name: str, labels: dict[str, str]) -> dict[Labels, float]:
        values = self.series.get(name, {})
        return {key: value for key, value in values.items() if key.issuperset(labels.items())}


class Window:
    """The readings of the last `WINDOW_S` seconds.

    Each method sums over the series that have the given labels.
    """

    def __init__(self) -> None:
        self._readings: deque[Reading] = deque()

    @property
    def seconds(self) -> float:
        return self._readings[-1].time_s - self._readings[0].time_s

    def add(self, reading: Reading) -> None:
        self._readings.append(reading)
        while len(self._readings) > 2 and reading.time_s - self._readings[1].time_s >= WINDOW_S:
            self._readings.popleft()

    def names(self, label: str, name: str, **labels: str) -> list[str]:
        """Return the values that `label` has in the series called `name`."""
        return sorted({dict(key)[label] for key in self._readings[-1].select(name, labels)})

    def now(self, name: str, **labels: str) -> float:
        return sum(self._readings[-1].select(name, labels).values())

    def growth(self, name: str, **labels: str) -> float:
        """Return how much a counter grew over the window.

        A series may be missing from a reading, and starts again from zero when its router restarts.
        """
        grown = 0.0
        for before, after in pairwise(each.select(name, labels) for each in self._readings):
            for key in before.keys() & after.keys():
                grown += after[key] - before[key] if after[key] >= before[key] else after[key]
        return grown

    def rate(self, name: str, **labels: str) -> float:
        return self.growth(name, **labels) / self.seconds if self.seconds else 0.0

    def ratio(self, part: str, whole: str, **labels: str) -> float | None:
        return _divide(self.growth(part, **labels), self.growth(whole, **labels))

    def mean(self, histogram: str, **labels: str) -> float | None:
        return self.ratio(f"{histogram}_sum", f"{histogram}_count", **labels)


def show_fleet(
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between readings.")] = 1.0,
    once: Annotated[bool, typer.Option("--once", help="Print one interval and leave.")] = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Show a running server's workers, load, cache use and hit rate, until Ctrl-C."""
    console = Console()
    window = Window()
    page = url.rstrip("/").removesuffix("/v1") + "/metrics"
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    with httpx.Client(headers=headers, timeout=TIMEOUT_S) as http:

        def refresh() -> RenderableType:
            window.add(_read(http, page))
            return render(window)

        try:
            frame = refresh()
            if console.is_terminal and not once:
                _follow(Live(frame, console=console, auto_refresh=False), refresh, interval)
            else:
                time.sleep(interval)
                console.print(refresh())
        except Failure as failure:
            failure.report()
            raise typer.Exit(1) from None


def _follow(live: Live, refresh: Callable[[], RenderableType], interval_s: float) -> None:
    """Redraw until Ctrl-C. A failed reading is shown, and does not end the loop."""
    with suppress(KeyboardInterrupt), live:
        while True:
            live.refresh()
            time.sleep(interval_s)
            try:
                live.update(refresh())
            except Failure as failure:
                live.update(Text(inert(str(failure)), "red"))


def _read(http: httpx.Client, page: str) -> Reading:
    try:
        response = http.get(page)
        if response.status_code != 200:
            raise ValueError(f"{response.status_code} {response.reason_phrase}")
        return Reading.parse(response.text, time.monotonic())
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise Failure(f"Cannot read {page} ({error}). Is `prefixserve serve` running?") from None


def render(window: Window) -> RenderableType:
    """Draw one frame, with a section for each model and each encoder."""
    parts: list[RenderableType] = []
    for model in window.names("model", "workers_ready"):
        parts += [_model(window, model), _workers(window, model)]
        parts += [*_drafters(window, model), *_tiers(window, model), Text()]
    for model in window.names("model", "encoder_requests_total"):
        parts += [_encoder(window, model), Text()]
    return Group(*parts, Text(f"Rates and shares cover the last {window.seconds:.0f} s.", "dim"))


def _model(window: Window, model: str) -> Text:
    ready = window.now("workers_ready", model=model)
    hits = ("cached_tokens_total", "prompt_tokens_total")
    all_hits = _divide(*(window.now(name, model=model) for name in hits))
    failed = [
        window.now("requests_total", model=model, outcome=o) for o in ("error", "unavailable")
    ]
    return Text.assemble(
        (inert(model), "bold"),
        (f"   {ready:.0f} ready", "green" if ready else "red"),
        f"   {window.now('failovers_total', model=model):,.0f} moved   {sum(failed):,.0f} failed\n",
        f"{window.rate('requests_total', model=model):,.1f} requests/s   ",
        f"{window.rate('prompt_tokens_total', model=model):,.0f} prompt tokens/s   ",
        f"{window.rate('generation_tokens_total', model=model):,.0f} generated tokens/s\n",
        f"cache hits {_show(window.ratio(*hits, model=model), '{:.0%}')} ",
        f"({_show(all_hits, '{:.0%}')} since the start)   ",
        f"first token {_milliseconds(window.mean('time_to_first_token_seconds', model=model))}   ",
        f"each later {_milliseconds(window.mean('time_per_output_token_seconds', model=model))}",
    )


def _workers(window: Window, model: str) -> Table:
    figures = ("Running", "Waiting", "Busy", "Batch", "Drafts kept", "KV in use")
    columns = (Column(name, justify="right") for name in figures)
    table = Table("Worker", *columns, box=None, pad_edge=False, header_style="bold cyan")
    for worker in window.names("worker", "kv_blocks_capacity", model=model):
        used, blocks = (window.now(f"kv_blocks_{n}", worker=worker) for n in ("used", "capacity"))
        kept = window.ratio("draft_tokens_accepted_total", "draft_tokens_total", worker=worker)
        table.add_row(
            Text(inert(worker)),
            f"{window.now('requests_running', worker=worker):.0f}",
            f"{window.now('requests_waiting', worker=worker):.0f}",
            # A step is counted when it ends, so a long one can overfill the window.
            f"{min(1, window.rate('busy_seconds_total', worker=worker)):.0%}",
            _show(window.mean("batch_size", worker=worker), "{:.1f}"),
            _show(kept, "{:.0%}"),
            _bar(_divide(used, blocks) or 0),
        )
    return table


def _drafters(window: Window, model: str) -> list[Table]:
    """Return a table of each drafter's share of accepted tokens, if any has drafted."""
    verified, accepted = "drafter_tokens_total", "drafter_tokens_accepted_total"
    positions = range(DRAFT_POSITIONS)
    figures = ("Drafts/s", "Kept", *(f"#{position + 1}" for position in positions))
    columns = (Column(name, justify="right") for name in figures)
    table = Table("Drafter", *columns, box=None, pad_edge=False, header_style="bold cyan")
    for drafter in window.names("drafter", verified, model=model):
        labels = {"model": model, "drafter": drafter}
        shares = [window.ratio(accepted, verified, **labels)]
        shares += [window.ratio(accepted, verified, **labels, position=str(n)) for n in positions]
        table.add_row(
            Text(inert(drafter)),
            f"{window.rate(verified, **labels):,.0f}",
            *(_show(share, "{:.0%}") for share in shares),
        )
    return [table] if table.row_count else []


def _tiers(window: Window, model: str) -> list[Table]:
    """Return a table of the tiers that are configured or have been used, if there are any.

    Workers may share one disk.
    """
    figures = ("Hits", "Loaded", "Each load", "Stored", "Failed", "Holds", "Full")
    columns = (Column(name, justify="right") for name in figures)
    table = Table("Tier", *columns, box=None, pad_edge=False, header_style="bold cyan")
    prompt_tokens = window.growth("prompt_tokens_total", model=model)
    reported = window.names("tier", "kv_tier_bytes_capacity", model=model)
    for tier in dict.fromkeys([*BUILT_IN_TIERS, *reported]):
        labels = {"model": model, "tier": tier}
        held, capacity, loads, failed = (
            window.now(f"kv_tier_{name}", **labels)
            for name in ("bytes_used", "bytes_capacity", "loads_total", "failures_total")
        )
        if capacity or loads or failed:
            hits = _divide(window.growth("kv_tier_hit_tokens_total", **labels), prompt_tokens)
            load_s = window.ratio("kv_tier_load_seconds_total", "kv_tier_loads_total", **labels)
            table.add_row(
                tier,
                # A load is counted before its request's prompt is.
                _show(hits and min(1, hits), "{:.0%}"),
                f"{decimal(round(window.rate('kv_tier_loaded_bytes_total', **labels)))}/s",
                _milliseconds(load_s),
                f"{decimal(round(window.rate('kv_tier_stored_bytes_total', **labels)))}/s",
                f"{failed:,.0f}",
                decimal(round(held)) if capacity else "-",
                _show(_divide(held, capacity), "{:.0%}"),
            )
    return [table] if table.row_count else []


def _encoder(window: Window, model: str) -> Text:
    return Text.assemble(
        (inert(model), "bold"),
        f"\n{window.rate('encoder_requests_total', model=model):,.1f} requests/s   ",
        f"{window.rate('encoder_tokens_total', model=model):,.0f} tokens/s   ",
        f"latency {_milliseconds(window.mean('encoder_request_duration_seconds', model=model))}",
    )


def _bar(share: float) -> str:
    return ("█" * round(share * BAR_CELLS)).ljust(BAR_CELLS, "░") + f" {share:4.0%}"


def _divide(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _milliseconds(seconds: float | None) -> str:
    return _show(seconds and seconds * 1000, "{:,.0f} ms")


def _show(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)
