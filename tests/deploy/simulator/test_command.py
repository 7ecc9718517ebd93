import json

import httpx
import pytest
from PIL import Image
from typer import Typer
from typer.testing import CliRunner

from prefixserve.deploy.simulator.baselines import POLICY_NAMES
from prefixserve.deploy.simulator.command import simulate
from support import traces

RATES = {"step_s": 0.02, "token_s": 1e-4, "pair_s": 0.0, "context_s": 0.0}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    traces.write_trace(tmp_path / "trace.jsonl", traces.agents(40))
    app = Typer(rich_markup_mode=None)
    app.command()(simulate)
    return lambda flags, trace="trace.jsonl": CliRunner().invoke(app, [trace, *flags.split()])


@pytest.fixture
def written(run, tmp_path):
    def read(flags):
        result = run(f"{flags} --json out.json")
        assert result.exit_code == 0, result.output
        return json.loads((tmp_path / "out.json").read_text()), " ".join(result.output.split())

    return read


def test_a_sweep_gives_a_table_json_and_a_plot(written, tmp_path):
    flags = "--workers 2 --cache-tokens 50k,1M --load 0.5 --policy all --plot out.png"
    report, output = written(flags)
    rows = report["results"]
    assert [(row["cache_tokens"], row["policy"], row["load"]) for row in rows] == [
        (cache, policy, 0.5) for cache in (50_000, 1_000_000) for policy in POLICY_NAMES
    ]
    assert all(f"{row['policy']} {row['hit_rate']:.1%}" in output for row in rows)
    assert len(Image.open(tmp_path / "out.png").getcolors(1 << 24)) > 100
    assert written(flags.removesuffix("--plot out.png"))[0] == report


def test_tiers_and_prefill_workers_are_swept_like_the_rest(written):
    flags = "--workers 1 --cache-tokens 25k --host-cache-tokens 0,1M --link-gb-per-s 25"
    report, output = written(f"{flags} --prefill-workers 0,1")
    rows = {(row["prefill_workers"], row["host_cache_tokens"]): row for row in report["results"]}
    assert list(rows) == [(0, 0), (0, 10**6), (1, 0), (1, 10**6)]
    assert rows[0, 10**6]["hit_rate"] > rows[0, 0]["hit_rate"] and rows[1, 0]["split_prefills"]
    assert f"{rows[0, 10**6]['loaded']['host']:.1%} from host" in output


def test_an_autoscaled_fleet_reports_its_worker_hours(written, run):
    report, output = written("--max-workers 4 --scale-to goal,0.05 --start-s 5 --link-gb-per-s 25")
    by_goal, by_requests = report["results"]
    assert by_goal["scaling"] == "scaled to the goal with at most 4"
    assert by_goal["workers"] == 1 and by_requests["peak_workers"] == 4
    assert by_goal["worker_hours"] < by_requests["worker_hours"]
    assert f"takes {by_requests['worker_hours']:.3g} worker-hours" in output
    for flags, fault in [
        ("--scale-to goal", "need --max-workers"),
        ("--max-workers 2 --workers 3", "2 is below --workers, 3"),
        ("--max-workers 2 --scale-to fast", "'fast' is not a number"),
        ("--max-workers 2 --start-s 0", "0 is not a positive number"),
        ("--max-workers 2 --load 0.5", "no fixed capacity"),
    ]:
        assert fault in run(flags).output


def test_it_names_the_fewest_workers_that_meet_the_goal(written, tmp_path):
    """Eight prompts of a quarter of a second each arrive at once."""
    line = {"timestamp": 0, "input_length": 8192, "output_length": 2}
    traces.write_trace(tmp_path / "trace.jsonl", [line | {"hash_ids": [n] * 16} for n in range(8)])
    report, output = written("--workers 7,8,16 --ttft-goal 0.3")
    assert [row["within_goal"] >= 0.9 for row in report["results"]] == [False, True, True]
    assert output.endswith("speed 1: 8")


def test_a_fleet_that_can_serve_nothing_is_reported(written):
    report, output = written("--workers 1 --cache-tokens 512 --plot out.svg")
    assert report["results"][0]["refused"] == report["results"][0]["requests"]
    assert output.endswith("more than 1")


def test_a_report_s_profile_can_be_used_again(written, tmp_path):
    (tmp_path / "p.yaml").write_text("step_s: 2e-2\ntoken_s: 1e-4\npair_s: 0\ncontext_s: 0\n")
    report, _ = written("--workers 2 --profile p.yaml")
    assert RATES.items() <= report["profile"].items()
    (tmp_path / "p.json").write_text(json.dumps(report["profile"]))
    assert written("--workers 2 --profile p.json")[0] == report


def test_calibration_takes_the_median_of_the_models_ready_workers(run, written, monkeypatch):
    limits = {"max_step_tokens": 512, "max_running_sequences": 8}
    worker = {"state": "ready", "model": "a", "blocks_total": 9000, "block_size": 16, **limits}
    host = {"bytes_total": 10**9, "rates": {"token_s": 1e-6, "token_bytes": 8000.0}}
    worker |= {"node": "n", "tiers": {"host": host}}
    workers = [worker | {"rates": RATES | {"step_s": step_s}} for step_s in (9, 0.02, 0.01)]
    workers += [workers[0] | {"model": "b"}, workers[0] | {"state": "draining"}]

    def get(url, headers):
        status = 200 if headers == {"Authorization": "Bearer key"} else 401
        return httpx.Response(status, json={"workers": workers}, request=httpx.Request("GET", url))

    monkeypatch.setattr(httpx, "get", get)
    flags = "--workers 2 --calibrate http://127.0.0.1:8000"
    assert "401" in run(flags).output
    assert "ready: a, b" in run(f"{flags} --api-key key").output
    report, _ = written(f"{flags} --api-key key --model a")
    assert (RATES | limits | {"cache_tokens": 144_000}).items() <= report["profile"].items()
    tiers = {"host_cache_tokens": 125_000, "host_gb_per_s": 8, "link_gb_per_s": 0}
    assert tiers.items() <= report["profile"].items()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workers 2,x", "--workers: 'x' is not a number"),
        ("--workers 0", "--workers: 0 is not a positive number"),
        ("--routers 1.5", "--routers: 1.5 is not a whole number"),
        ("--speed nan", "--speed: nan is not a positive number"),
        ("--speed 1 --load 1", "either --speed or --load"),
        ("--cache-tokens 100", "less than one block of 512"),
        ("--host-cache-tokens 0,100", "--host-cache-tokens: 100 is less than one block"),
        ("--disk-cache-tokens -1", "--disk-cache-tokens: -1 is not a positive number"),
        ("--host-gb-per-s 0", "--host-gb-per-s: 0 is not a positive number"),
        ("--prefill-workers 1", "give --link-gb-per-s"),
        ("--policy best", "'best' is not 'all' or one of predicted_time"),
        ("--minutes 1e-9 --load 1", "all arrive at once"),
        ("--profile missing.yaml", "--profile: The file cannot be read"),
        ("--plot out.txt", "should end in .png"),
        ("--json missing/out.json", "not a file in an existing folder"),
        ("--json trace.jsonl", "is the trace itself"),
    ],
)
def test_a_bad_option_is_named(run, flags, message):
    result = run(flags)
    assert result.exit_code == 2 and message in result.output


def test_a_bad_trace_is_named_with_its_line(run, tmp_path):
    (tmp_path / "bad.jsonl").write_text("\noops\n")
    result = run("", "bad.jsonl")
    assert result.exit_code == 2 and "bad.jsonl: Line 2: 'oops'" in result.output
