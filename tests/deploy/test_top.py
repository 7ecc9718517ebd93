import io
import subprocess

import pytest
from rich.console import Console
from typer.testing import CliRunner

from prefixserve.deploy.cli import app, top
from prefixserve.deploy.cli.client import Failure
from prefixserve.router.dispatch.telemetry.page import MetricsPage
from prefixserve.workers.common.protocol.events import DrafterStats, Stats
from support.api_server import ApiServer
from support.cluster import ENCODER, free_port, script
from support.scripted_fleet import ScriptedFleet


def window_of(*pages, interval_s=2):
    window = top.Window()
    for number, page in enumerate(pages):
        text = "".join(f"prefixserve_{series} {value}\n" for series, value in page.items())
        window.add(top.Reading.parse(text, number * interval_s))
    return window


def lines_of(window):
    console = Console(width=80, file=io.StringIO())
    console.print(top.render(window))
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def busy_page(prompt, cached, steps):
    model, worker = '{model="m[red]"}', '{model="m[red]",worker="w"}'
    return {
        f"workers_ready{model}": 1,
        f"prompt_tokens_total{model}": prompt,
        f"cached_tokens_total{model}": cached,
        f"requests_running{worker}": 7,
        f"requests_waiting{worker}": 3,
        f"kv_blocks_used{worker}": 120,
        f"kv_blocks_capacity{worker}": 400,
        f"busy_seconds_total{worker}": steps / 100,
        f"batch_size_count{worker}": steps,
        f"batch_size_sum{worker}": steps * 6.5,
        f"draft_tokens_total{worker}": steps * 5,
        f"draft_tokens_accepted_total{worker}": steps * 2,
    }


def test_it_shows_load_cache_use_and_the_recent_hit_rate():
    lines = lines_of(window_of(busy_page(1000, 50, 100), busy_page(2000, 800, 200)))
    assert lines[0] == "m[red] 1 ready 0 moved 0 failed"
    assert "500 prompt tokens/s" in lines[1]
    assert lines[2].startswith("cache hits 75% (40% since the start)")
    assert lines[4] == "w 7 3 50% 6.5 40% ███░░░░░░░ 30%"


@pytest.mark.anyio
async def test_it_shows_each_drafters_acceptance_by_position():
    window = top.Window()
    for turn in (1, 2):
        fleet = ScriptedFleet(workers=1)
        drafted = DrafterStats(verified=(100 * turn, 60 * turn), accepted=(70 * turn, 30 * turn))
        fleet.workers[0].stats = Stats(drafters={"eagle3": drafted})
        async with fleet:
            page = MetricsPage({"fake": fleet.router.connections()}, {}).render().decode()
        window.add(top.Reading.parse(page, 2 * turn))
    assert lines_of(window)[6] == "eagle3 80 62% 70% 50% - - - - - -"


@pytest.mark.parametrize("used", ["host", "archive"])
def test_it_shows_the_tiers_that_exist(used):
    def page(turn):
        host, disk = (f'{{model="m[red]",worker="w",tier="{tier}"}}' for tier in (used, "disk"))
        grown = {"hit_tokens": 250, "loaded_bytes": 8e6, "loads": 4, "load_seconds": 0.1}
        return (
            busy_page(1000 * turn, 0, 0)
            | {f"kv_tier_{name}_total{host}": turn * value for name, value in grown.items()}
            | {f"kv_tier_bytes_used{host}": 1e9, f"kv_tier_bytes_capacity{host}": 4e9}
            | {f"kv_tier_bytes_capacity{disk}": 0}
        )

    assert lines_of(window_of(page(1), page(2)))[6:8] == [
        f"{used} 25% 4.0 MB/s 25 ms 0 bytes/s 0 1.0 GB 25%",
        "",
    ]


def test_an_idle_server_has_no_shares_to_show():
    lines = lines_of(window_of(busy_page(0, 0, 0)))
    assert lines[2] == "cache hits - (- since the start) first token - each later -"


def test_a_router_that_restarts_or_misses_a_page_gives_no_spike_and_no_negative_rate():
    a, b = 'requests_total{router="0"}', 'requests_total{router="1"}'
    window = window_of({a: 500, b: 900}, {a: 510}, {a: 4, b: 905}, {a: 6, b: 908})
    assert window.growth("requests_total") == 10 + 4 + 2 + 3


def test_old_readings_leave_the_window():
    window = window_of(*({"requests_total": min(n, 3)} for n in range(9)))
    assert (window.seconds, window.rate("requests_total")) == (top.WINDOW_S, 0)


def test_the_live_view_outlasts_an_outage_and_ends_quietly_on_ctrl_c(monkeypatch):
    page = top.Reading.parse('prefixserve_workers_ready{model="m"} 1', 0)
    back = top.Reading.parse('prefixserve_workers_ready{model="back"} 1', 1)
    events = iter([page, Failure("gone"), back, KeyboardInterrupt()])

    def read(*_):
        if isinstance(event := next(events), BaseException):
            raise event
        return event

    monkeypatch.setattr(top, "_read", read)
    terminal = {"TTY_COMPATIBLE": "1", "TERM": "xterm"}
    result = CliRunner().invoke(app, ["top", "--interval", "0.1"], env=terminal)
    assert result.exit_code == 0
    assert result.stdout.index("gone") < result.stdout.index("back")


@pytest.mark.parametrize("cause", ["refused", "404 Not Found"])
def test_an_address_without_metrics_gives_one_line_and_a_failing_status(cause):
    with ApiServer() as server:
        url = f"http://127.0.0.1:{free_port()}" if cause == "refused" else f"{server.url}/other"
        result = CliRunner().invoke(app, ["top", "--url", url])
    [line] = result.stderr.splitlines()
    assert result.exit_code == 1
    assert f"{url}/metrics" in line and cause in line


def test_in_a_pipe_it_prints_every_worker_of_a_real_server_once(cluster):
    workers = cluster.wait_for_workers(None, 3)
    command = [script("prefixserve"), "top", "--interval", "0.1", "--url", f"{cluster.url}/v1"]
    shown = subprocess.check_output(command, text=True, timeout=60)
    for name in ("tiny   2 ready", "other   1 ready", ENCODER, *(w["id"] for w in workers)):
        assert shown.count(name) == 1
