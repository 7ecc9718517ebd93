"""Writes Grafana's dashboards: `python -m prefixserve.deploy.monitoring.dashboards`."""

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from .panels import (
    Panel,
    board,
    figure,
    graph,
    of_model,
    of_worker,
    percentiles,
    rate,
    ratio,
    total,
)

FOLDER = Path(__file__).parent / "grafana" / "dashboards"

_SHARE = "percentunit"
_PER_SECOND = "cps"
_PROMPT = of_model("prompt_tokens_total")
_CACHED = of_model("cached_tokens_total")
_PREDICTED = of_model("predicted_cached_tokens_total")
_GENERATED = of_model("generation_tokens_total")
_DRAFTS = of_worker("draft_tokens_total")
_ACCEPTED = of_worker("draft_tokens_accepted_total")


def fleet() -> dict[str, list[Panel]]:
    """Return the rows of the dashboard for traffic, latency and workers."""
    outcomes = {"{{outcome}}": rate(of_model("requests_total"), "outcome")}
    refusals = {"{{status}}": rate("prefixserve_requests_refused_total", "status")}
    tokens = {"prompt": rate(_PROMPT), "generated": rate(_GENERATED)}
    return {
        "Totals": [
            figure("Workers", "short", "Ready for traffic.", total(of_model("workers_ready"))),
            _since_start("Requests", of_model("requests_total")),
            _since_start("Prompt tokens", _PROMPT),
            _since_start("Cached tokens", _CACHED),
            _since_start("Generated tokens", _GENERATED),
            _since_start("Encoder tokens", of_model("encoder_tokens_total")),
        ],
        "Traffic": [
            graph("Outcomes", "reqps", "Generations, by how they ended.", outcomes),
            graph("Refused", "reqps", "Before dispatch, for all models.", refusals),
            graph("Tokens", _PER_SECOND, "The prompt's include those cached.", tokens),
            _by_model(
                "Failovers", "reqps", "Requests moved from a lost worker.", "failovers_total"
            ),
        ],
        "Latency": [
            _latency("First token", "From dispatch.", "time_to_first_token"),
            _time_per_token(),
            _latency("Queue wait", "At the worker, before a request runs.", "queue_wait"),
            _latency("Whole request", "From dispatch to the last token.", "request_duration"),
        ],
        "Workers": [
            _level("Running", "Requests in the batch.", "requests_running"),
            _level("Waiting", "Requests in the queue.", "requests_waiting"),
            _busy(),
            _batch_size(),
        ],
        "Encoders": _encoders(),
    }


def routing() -> dict[str, list[Panel]]:
    """Return the rows of the dashboard for cache hits, load balance and tiers."""
    hits = {
        "{{model}} actual": ratio(_CACHED, _PROMPT, "model"),
        "{{model}} predicted": ratio(_PREDICTED, _PROMPT, "model"),
    }
    sources = {"cached": rate(_CACHED), "computed": f"{rate(_PROMPT)} - {rate(_CACHED)}"}
    used = f"{of_worker('kv_blocks_used')} / {of_worker('kv_blocks_capacity')}"
    load = f"{of_worker('requests_running')} + {of_worker('requests_waiting')}"
    routers = {"router {{router}}": rate(of_model("requests_total"), "router")}
    return {
        "In the time range": [
            _share("Hit rate", "Prompt tokens found in a cache.", _CACHED, _PROMPT),
            _share("Predicted hit rate", "Those that the routers expected.", _PREDICTED, _PROMPT),
        ],
        "Reuse": [
            graph("Cache hits", _SHARE, "The two part when the routers' index is stale.", hits),
            graph("Prompt sources", _PER_SECOND, "Tokens, leaving out recomputed ones.", sources),
            _latency("First token", "What routing tries to shorten.", "time_to_first_token"),
        ],
        "Balance": [
            graph("Load", "short", "Requests running and waiting.", {"{{worker}}": load}),
            _level("Pending prefill", "Prompt tokens still to compute.", "prefill_tokens_pending"),
            _busy(),
            graph("Routers", "reqps", "The generations that each one handled.", routers),
        ],
        "KV cache": [
            graph("In use", _SHARE, "Held by requests, not merely cached.", {"{{worker}}": used}),
            _by_worker("Evictions", _PER_SECOND, "Cached blocks given up.", "kv_evictions_total"),
            _by_worker("Preemptions", "reqps", "Set back for lack of blocks.", "preemptions_total"),
        ],
        **_tiers(),
    }


def speculation() -> dict[str, list[Panel]]:
    """Return the rows of the dashboard for speculative decoding."""
    all_accepted = of_model("draft_tokens_accepted_total")  # the routers' counts name no worker
    acceptance = {"{{worker}}": ratio(_ACCEPTED, _DRAFTS, "worker")}
    drafts = {"verified": rate(_DRAFTS), "accepted": rate(_ACCEPTED)}
    saved = {"{{model}}": ratio(all_accepted, _GENERATED, "model")}
    depth = {"{{worker}}": ratio(_DRAFTS, of_worker("batch_size_sum"), "worker")}
    kept, verified = of_worker("drafter_tokens_accepted_total"), of_worker("drafter_tokens_total")
    by_drafter = {"{{drafter}}": ratio(kept, verified, "drafter")}
    by_position = {"{{position}}": ratio(kept, verified, "position")}
    return {
        "In the time range": [
            _share("Accepted", "Of the drafts that were verified.", _ACCEPTED, _DRAFTS),
            _share(
                "Drafted output", "Generated tokens that were drafts.", all_accepted, _GENERATED
            ),
        ],
        "Drafts": [
            graph("Acceptance", _SHARE, "Of the drafts that were verified.", acceptance),
            graph("Draft tokens", _PER_SECOND, "The gap between the two is wasted work.", drafts),
            graph("Output from drafts", _SHARE, "Generated tokens that were drafts.", saved),
        ],
        "Acceptance in detail": [
            graph("By drafter", _SHARE, "Of the drafts that were verified.", by_drafter),
            graph("By position", _SHARE, "A sequence's first draft in a step is 0.", by_position),
        ],
        "Against load": [
            graph("Depth", "short", "Drafts for a sequence in a step. Load lowers it.", depth),
            _batch_size(),
            _time_per_token(),
        ],
    }


def _tiers() -> dict[str, list[Panel]]:
    def by_tier(title: str, unit: str, description: str, counter: str) -> Panel:
        rates = rate(of_worker(f"kv_tier_{counter}_total"), "tier")
        return graph(title, unit, description, {"{{tier}}": rates})

    spent = rate(of_worker("kv_tier_load_seconds_total"), "tier")
    loads = rate(of_worker("kv_tier_loads_total"), "tier")
    load_s = f"{spent} / clamp_min({loads}, 1e-9)"
    held = {"{{worker}} {{tier}}": of_worker("kv_tier_bytes_used")}
    return {
        "Loads from tiers": [
            by_tier("Tier hits", _PER_SECOND, "Tokens loaded rather than computed.", "hit_tokens"),
            by_tier("Loaded", "Bps", "KV that was brought to the device.", "loaded_bytes"),
            graph("Load time", "s", "Of one prefix, on average.", {"{{tier}}": load_s}),
            _by_model(
                "Split prefills", "reqps", "Done by prefill workers.", "split_prefills_total"
            ),
        ],
        "Stores in tiers": [
            graph("Held", "bytes", "Workers that share a disk each count all of it.", held),
            by_tier("Stored", "Bps", "Written, or sent to peers.", "stored_bytes"),
            by_tier("Tier evictions", _PER_SECOND, "Entries given up for new ones.", "evictions"),
            by_tier(
                "Tier failures", _PER_SECOND, "Each is a miss, and fails no request.", "failures"
            ),
        ],
    }


def _encoders() -> list[Panel]:
    statuses = {"{{status}}": rate(of_model("encoder_requests_total"), "status")}
    fills = of_model("encoder_batch_fill_ratio_sum"), of_model("encoder_batch_fill_ratio_count")
    return [
        graph("Encoder requests", "reqps", "By status; 499 means that the client left.", statuses),
        _by_model("Encoded tokens", _PER_SECOND, "Of answered requests.", "encoder_tokens_total"),
        _latency("Encoder latency", "From dispatch to the answer.", "encoder_request_duration"),
        graph("Fill", _SHARE, "Of a forward pass.", {"{{model}}": ratio(*fills, "model")}),
    ]


def _since_start(title: str, counter: str) -> Panel:
    # The raw counter equals what the clients were told; `increase` would extrapolate.
    return figure(title, "short", "Since the routers started.", total(counter))


def _share(title: str, description: str, part: str, whole: str) -> Panel:
    return figure(title, _SHARE, description, ratio(part, whole, window="$__range"))


def _latency(title: str, description: str, histogram: str) -> Panel:
    return graph(title, "s", description, percentiles(f"{histogram}_seconds"))


def _level(title: str, description: str, gauge: str) -> Panel:
    return graph(title, "short", description, {"{{worker}}": of_worker(gauge)})


def _by_model(title: str, unit: str, description: str, counter: str) -> Panel:
    return graph(title, unit, description, {"{{model}}": rate(of_model(counter), "model")})


def _by_worker(title: str, unit: str, description: str, counter: str) -> Panel:
    return graph(title, unit, description, {"{{worker}}": rate(of_worker(counter), "worker")})


def _time_per_token() -> Panel:
    return _latency("Time per token", "A request's mean, after its first.", "time_per_output_token")


def _busy() -> Panel:
    return _by_worker("Busy", _SHARE, "Time spent in steps.", "busy_seconds_total")


def _batch_size() -> Panel:
    mean = ratio(of_worker("batch_size_sum"), of_worker("batch_size_count"), "worker")
    return graph("Batch size", "short", "Sequences in a step, on average.", {"{{worker}}": mean})


def render() -> dict[str, str]:
    """Return the JSON text of each dashboard, by file name."""
    encoder = JSONEncoder(sort_keys=True, indent=1)
    titles = {fleet: "fleet", routing: "routing and cache", speculation: "speculation"}
    return {
        f"{rows.__name__}.json": encoder.encode(board(rows.__name__, title, rows()).build()) + "\n"
        for rows, title in titles.items()
    }


if __name__ == "__main__":
    for name, text in render().items():
        (FOLDER / name).write_text(text)
