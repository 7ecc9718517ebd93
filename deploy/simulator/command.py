"""The `prefixserve simulate` command: it checks the options, runs each scenario and reports."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from ...configs.settings import AutoscalingSettings
from ..terminal import inert
from . import profile as profiles
from .autoscaler import DEFAULT_START_S, Scaling
from .baselines import POLICY_NAMES
from .bounds import capacity_speed
from .replay import Scenario
from .report import advice, plot, tables
from .results import Goal, measure
from .trace import Trace, TraceError, read_trace

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
MULTIPLES = {"k": 1e3, "m": 1e6}


def _sweep(help_text: str) -> object:
    """Declare an option that takes a comma-separated list of values to try."""
    return typer.Option(help=help_text, metavar="LIST", rich_help_panel="Sweeps (comma-separated)")


def simulate(
    trace: Annotated[Path, typer.Argument(help="Requests in Mooncake's JSONL format.")],
    workers: Annotated[
        str, _sweep("How many workers. By default 2,4,8, or 1 with --max-workers.")
    ] = "",
    cache_tokens: Annotated[
        str | None, _sweep("KV tokens of each worker, such as 400k,2M. By default the profile's.")
    ] = None,
    host_cache_tokens: Annotated[
        str | None, _sweep("Further KV tokens in each worker's host memory. By default 0.")
    ] = None,
    disk_cache_tokens: Annotated[
        str | None, _sweep("KV tokens on each worker's disk. By default 0.")
    ] = None,
    link_gb_per_s: Annotated[
        str | None, _sweep("How fast a worker fetches KV from another. By default 0: not at all.")
    ] = None,
    prefill_workers: Annotated[str, _sweep("Further workers, for long prompts.")] = "0",
    speed: Annotated[str | None, _sweep("Multiples of the trace's speed. By default 1.")] = None,
    load: Annotated[
        str | None, _sweep("Instead of --speed: shares of round robin's capacity, such as 0.85.")
    ] = None,
    policy: Annotated[str, _sweep(f"'all', or of: {', '.join(POLICY_NAMES)}.")] = "predicted_time",
    routers: Annotated[str, _sweep("How many routers.")] = "1",
    max_workers: Annotated[
        int | None, typer.Option(help="Autoscale from --workers up to this many.")
    ] = None,
    scale_to: Annotated[
        str | None, _sweep("With --max-workers: 'goal' (the default), or requests for each worker.")
    ] = None,
    start_s: Annotated[
        float | None, typer.Option(help="With --max-workers: a worker's start-up. By default 60.")
    ] = None,
    host_gb_per_s: Annotated[
        float | None, typer.Option(help="Between host memory and the device. By default 50.")
    ] = None,
    disk_gb_per_s: Annotated[float | None, typer.Option(help="By default 5.")] = None,
    minutes: Annotated[float | None, typer.Option(help="Use only the trace's start.")] = None,
    profile: Annotated[
        Path | None, typer.Option(help="Step costs in YAML. By default an 8B model on an H100.")
    ] = None,
    calibrate: Annotated[
        str | None, typer.Option(help="Take the profile from a running server.", metavar="URL")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Which model to calibrate on.")] = None,
    api_key: Annotated[
        str | None, typer.Option(help="For --calibrate.", envvar="PREFIXSERVE_API_KEY")
    ] = None,
    ttft_goal: Annotated[float, typer.Option(help="Seconds to the first token.")] = Goal().ttft_s,
    tpot_goal: Annotated[float, typer.Option(help="Seconds per later token.")] = Goal().tpot_s,
    seed: Annotated[int, typer.Option(help="Breaks ties, and deals requests to routers.")] = 0,
    json_path: Annotated[Path | None, typer.Option("--json", help="Write the results.")] = None,
    plot_path: Annotated[Path | None, typer.Option("--plot", help="Draw the results.")] = None,
) -> None:
    """Replay a trace in virtual time, to see how many workers it needs."""
    _exclusive("--speed", speed, "--load", load)
    _exclusive("--profile", profile, "--calibrate", calibrate)
    _check_output("--json", json_path, trace)
    _check_output("--plot", plot_path, trace, PLOT_SUFFIXES)
    goal = Goal(_positive("--ttft-goal", ttft_goal), _positive("--tpot-goal", tpot_goal))
    speeds_or_loads = (
        _numbers("--speed", speed or "1") if load is None else _numbers("--load", load)
    )
    worker_counts = _counts("--workers", workers or ("2,4,8" if max_workers is None else "1"))
    scalings = _scalings(max_workers, scale_to, start_s, goal, max(worker_counts))
    if max_workers is not None and load is not None:
        message = "a fleet that scales has no fixed capacity; give --speed"
        raise typer.BadParameter(message, param_hint="--load")
    router_counts = _counts("--routers", routers)
    policies = _policies(policy)
    with _errors_of("--calibrate" if calibrate else "--profile"):
        base = profiles.read_profile(profile) if profile else profiles.H100_8B
        base = profiles.calibrate(calibrate, model, api_key) if calibrate else base
    for key, given in (("host_gb_per_s", host_gb_per_s), ("disk_gb_per_s", disk_gb_per_s)):
        if given is not None:
            base = base.model_copy(update={key: _positive(_flag(key), given)})
    sweeps = {
        "cache_tokens": cache_tokens,
        "host_cache_tokens": host_cache_tokens,
        "disk_cache_tokens": disk_cache_tokens,
        "link_gb_per_s": link_gb_per_s,
    }
    variants = _variants(base, sweeps)
    prefiller_counts = _counts("--prefill-workers", prefill_workers, or_zero=True)
    if any(prefiller_counts) and not all(variant.link_gb_per_s for variant in variants):
        message = "their KV has to reach the other workers; give --link-gb-per-s, such as 25"
        raise typer.BadParameter(message, param_hint="--prefill-workers")
    with _errors_of(str(trace)):
        requests = read_trace(trace)
    if minutes is not None:
        requests = requests.first(60 * _positive("--minutes", minutes))
    _check_fit(requests, variants, load)

    scenarios = []
    for worker_count, prefiller_count, variant, speed_or_load in product(
        worker_counts, prefiller_counts, variants, speeds_or_loads
    ):
        unit = (
            1 if load is None else capacity_speed(requests, variant, worker_count + prefiller_count)
        )
        for router_count, scaling, name in product(router_counts, scalings, policies):
            scenarios.append(
                Scenario(
                    variant,
                    worker_count,
                    name,
                    speed_or_load * unit,
                    router_count,
                    seed,
                    prefill_workers=prefiller_count,
                    scaling=scaling,
                )
            )
    progress = Console(stderr=True)
    runs = track(
        scenarios, "Simulating", console=progress, transient=True, disable=not progress.is_terminal
    )
    results = [measure(requests, scenario, goal) for scenario in runs]

    console = Console(highlight=False, markup=False)
    console.print(
        f"{len(requests.arrivals):,} requests over {requests.duration_s:,.0f} s, "
        f"in blocks of {requests.block_size} tokens\n"
    )
    console.print(*tables(results))
    if load is None and max_workers is None:
        console.print(*advice(results, goal), sep="\n")
    if json_path:
        report = {"profile": base.model_dump(), "goal": goal._asdict()}
        with _errors_of("--json"):
            rows = [asdict(result) for result in results]
            json_path.write_text(json.dumps({**report, "results": rows}, indent=2) + "\n")
    if plot_path:
        with _errors_of("--plot"):
            plot(results, plot_path)


@contextmanager
def _errors_of(source: str) -> Iterator[None]:
    """Report a failure to read or write as a usage error that names this option or file."""
    try:
        yield
    except (TraceError, profiles.ProfileError, OSError) as error:
        raise typer.BadParameter(inert(str(error)), param_hint=inert(source)) from None


def _exclusive(flag: str, value: object, other_flag: str, other: object) -> None:
    if value is not None and other is not None:
        raise typer.BadParameter(f"give either {flag} or {other_flag}, not both")


def _check_output(
    flag: str, path: Path | None, trace: Path, suffixes: tuple[str, ...] = ()
) -> None:
    """Check an output path before the sweep, which may take minutes."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir():
        raise typer.BadParameter(f"{path} is not a file in an existing folder", param_hint=flag)
    if path.resolve() == trace.resolve():
        raise typer.BadParameter(f"{path} is the trace itself", param_hint=flag)
    if suffixes and path.suffix.lower() not in suffixes:
        raise typer.BadParameter(f"{path} should end in {', '.join(suffixes)}", param_hint=flag)


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def _variants(base: profiles.Profile, sweeps: dict[str, str | None]) -> list[profiles.Profile]:
    """Return a profile for each combination of the values that were given for its keys."""
    values: dict[str, Sequence[float]] = {}
    for key, text in sweeps.items():
        if text:
            parse = _counts if key.endswith("tokens") else _numbers
            values[key] = parse(_flag(key), text, or_zero=key != "cache_tokens")
    changes = [
        dict(zip(values, combination, strict=True)) for combination in product(*values.values())
    ]
    return [base.model_copy(update=change) for change in changes]


def _scalings(
    max_workers: int | None, scale_to: str | None, start_s: float | None, goal: Goal, least: int
) -> list[Scaling | None]:
    """Return each way to autoscale that was asked for, or only None for a fleet of fixed size."""
    if max_workers is None:
        if scale_to is not None or start_s is not None:
            raise typer.BadParameter("--scale-to and --start-s need --max-workers")
        return [None]
    if max_workers < least:
        message = f"{max_workers} is below --workers, {least}"
        raise typer.BadParameter(message, param_hint="--max-workers")
    start_s = DEFAULT_START_S if start_s is None else _positive("--start-s", start_s)
    scalings: list[Scaling | None] = []
    for aim in dict.fromkeys(map(str.strip, (scale_to or "goal").split(","))):
        if aim == "goal":
            fields = {"ttft_goal_s": goal.ttft_s, "tpot_goal_s": goal.tpot_s}
        else:
            fields = {"target_requests": _numbers("--scale-to", aim)[0]}
        settings = AutoscalingSettings.model_validate({"max_workers": max_workers} | fields)
        scalings.append(Scaling(settings, start_s))
    return scalings


def _check_fit(trace: Trace, variants: list[profiles.Profile], load: str | None) -> None:
    """Refuse caches that are smaller than the trace's blocks, and a load that has no meaning."""
    for profile, key in product(
        variants, ("cache_tokens", "host_cache_tokens", "disk_cache_tokens")
    ):
        tokens = getattr(profile, key)
        if 0 < tokens < trace.block_size:
            message = f"{tokens} is less than one block of {trace.block_size} tokens"
            raise typer.BadParameter(message, param_hint=_flag(key))
    if load is not None and not trace.duration_s:
        message = "the trace's requests all arrive at once, so it has no speed to scale"
        raise typer.BadParameter(message, param_hint="--load")


def _positive(flag: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter(f"{value:g} is not a positive number", param_hint=flag)
    return value


def _numbers(flag: str, text: str, or_zero: bool = False) -> list[float]:
    """Parse a comma-separated list of positive numbers, which may end in k or M."""
    values = []
    for item in map(str.strip, text.split(",")):
        multiple = MULTIPLES.get(item[-1:].lower())
        try:
            value = float(item[:-1]) * multiple if multiple else float(item)
        except ValueError:
            raise typer.BadParameter(f"{item!r} is not a number", param_hint=flag) from None
        values.append(0.0 if or_zero and value == 0 else _positive(flag, value))
    return list(dict.fromkeys(values))


def _counts(flag: str, text: str, or_zero: bool = False) -> list[int]:
    """Parse a list like `_numbers`, of whole numbers."""
    values = _numbers(flag, text, or_zero)
    for value in values:
        if not math.isclose(value, round(value)):
            raise typer.BadParameter(f"{value:g} is not a whole number", param_hint=flag)
    return [round(value) for value in values]


def _policies(text: str) -> list[str]:
    names = POLICY_NAMES if text == "all" else [name.strip() for name in text.split(",")]
    for name in names:
        if name not in POLICY_NAMES:
            message = f"{name!r} is not 'all' or one of {', '.join(POLICY_NAMES)}"
            raise typer.BadParameter(message, param_hint="--policy")
    return list(dict.fromkeys(names))
