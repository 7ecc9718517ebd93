"""Presents replays' results as tables, as the number of workers needed, and as a plot."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from .results import Goal, ReplayResult

ENOUGH = 0.9  # a fleet suffices if it serves this fraction of the requests within the goal


def _ms(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1000:,.0f}" if seconds >= 0.1 else f"{seconds * 1000:.1f}"


def _tokens(count: int) -> str:
    return f"{count / 1e6:.4g}M" if count >= 1e6 else f"{count / 1e3:.4g}k"


def _extras(result: ReplayResult) -> str:
    """Describe a fleet's tiers, links, prefill workers, routers and scaling, where it has any."""
    parts = {
        f"{_tokens(result.host_cache_tokens)} on the host": result.host_cache_tokens,
        f"{_tokens(result.disk_cache_tokens)} on disk": result.disk_cache_tokens,
        f"{result.link_gb_per_s:.3g} GB/s links": result.link_gb_per_s,
        f"{result.prefill_workers} more for prefill": result.prefill_workers,
        f"{result.routers} routers": result.routers > 1,
        f"{result.scaling}": result.scaling,
    }
    return "".join(f", {text}" for text, applies in parts.items() if applies)


def _notes(rows: Sequence[ReplayResult]) -> str:
    lines = [f"With an endless cache and no queue, mean TTFT would be {_ms(rows[0].ttft_floor_s)}."]
    for row in rows:
        if shares := ", ".join(f"{share:.1%} from {tier}" for tier, share in row.loaded.items()):
            lines.append(f"{row.policy} loads {shares}.")
        if row.scaling:
            hours = f"{row.worker_hours:.3g} worker-hours"
            lines.append(f"{row.policy} takes {hours}, and {row.peak_workers} workers at its peak.")
    return "\n".join(lines)


def _title(result: ReplayResult) -> str:
    load = "" if result.load is None else f" (load {result.load:.0%})"
    workers = "1 worker" if result.workers == 1 else f"{result.workers} workers"
    fleet = f"{workers} of {_tokens(result.cache_tokens)}{_extras(result)}"
    return f"{fleet}, speed {result.speed:.3g}{load}"


def _grouped(
    results: Iterable[ReplayResult], key: Callable[[ReplayResult], str]
) -> dict[str, list[ReplayResult]]:
    groups: dict[str, list[ReplayResult]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def tables(results: Sequence[ReplayResult]) -> Iterable[Table]:
    """Yield a table for each fleet and load, with a row for each policy."""
    headings = "Hit\nrate", "TTFT\nmean", "TTFT\np90", "TPOT\nmean", "TPOT\np99"
    for title, rows in _grouped(results, _title).items():
        table = Table(
            title=f"{title}; a pooled cache hits {rows[0].pooled_hit_rate:.1%}",
            title_justify="left",
            caption=_notes(rows),
            caption_justify="left",
            box=box.SIMPLE_HEAD,
            collapse_padding=True,
            min_width=79,
        )
        table.add_column("Policy\n(times in ms)", overflow="fold")
        for heading in (*headings, "Imbal-\nance", "Refused", "Within\ngoal"):
            table.add_column(heading, justify="right", overflow="fold")
        for row in rows:
            times = map(_ms, (row.ttft_mean_s, row.ttft_p90_s, row.tpot_mean_s, row.tpot_p99_s))
            outcomes = f"{row.imbalance:.0%}", str(row.refused), f"{row.within_goal:.1%}"
            table.add_row(row.policy, f"{row.hit_rate:.1%}", *times, *outcomes)
        yield table


def advice(results: Sequence[ReplayResult], goal: Goal) -> list[str]:
    """Return lines that give the fewest workers that suffice, among runs alike in all else."""

    def setting(result: ReplayResult) -> str:
        caches = _tokens(result.cache_tokens)
        return f"{result.policy}, {caches} tokens each{_extras(result)}, speed {result.speed:.3g}"

    lines = [
        f"Fewest workers that serve {ENOUGH:.0%} of requests within {goal.ttft_s:g} s to the first "
        f"token and {goal.tpot_s:g} s a token:"
    ]
    for name, rows in _grouped(results, setting).items():
        enough = [row.workers for row in rows if row.within_goal >= ENOUGH]
        largest = max(row.workers for row in rows)
        lines.append(f"  {name}: {min(enough) if enough else f'more than {largest}'}")
    return lines


def plot(results: Sequence[ReplayResult], path: Path) -> None:
    """Draw a panel for each figure, a row for each fleet and load, and a mark for each policy."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    panels = {
        "ttft_mean_s": "Time to first token, mean (s)",
        "ttft_p90_s": "Time to first token, p90 (s)",
        "tpot_mean_s": "Time per token, mean (s)",
        "hit_rate": "Hit rate",
        "within_goal": "Share within the goal",
    }
    titles = list(_grouped(results, _title))
    figure = Figure(figsize=(16, 1.6 + 0.45 * len(titles)), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (field, label) in zip(all_axes, panels.items(), strict=True):
        for index, (policy, rows) in enumerate(_grouped(results, lambda row: row.policy).items()):
            shown = [row for row in rows if getattr(row, field) is not None]
            axes.scatter(
                [getattr(row, field) for row in shown],
                [titles.index(_title(row)) for row in shown],
                label=policy,
                marker="oxs^vD+P*"[index % 9],
                s=70 if index == 0 else 28,
                alpha=0.85,
            )
        low, high = axes.dataLim.intervalx
        if field.endswith("_s") and 0 < 4 * low < high:
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
            axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
            axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_xlabel(label)
        axes.grid(alpha=0.3)
    all_axes[0].set_yticks(range(len(titles)), titles)
    all_axes[0].set_ylim(len(titles) - 0.5, -0.5)
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=9)
    figure.savefig(path, dpi=90)
