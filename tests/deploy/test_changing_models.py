"""One real server whose models change. The tests run in order, each on what the last one left."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

from prefixserve.deploy.cli import app
from support.changing import SMALL, answers_alone, ask, body, load, save_variant, states
from support.cluster import Server, wait_for

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [save_variant(tmp_path_factory.mktemp("variant"), seed) for seed in range(2)]


@pytest.fixture(scope="module")
def expected(folders):
    first, second = (answers_alone(folder)[0] for folder in folders)
    assert first != second
    return first, second


@pytest.fixture(scope="module")
def server(folders):
    chat = {"model": folders[0], "served_model_name": "chat"} | SMALL
    nap = {"model": folders[1], "served_model_name": "nap", "on_demand": True, "idle_s": 1} | SMALL
    with Server({"models": [chat, nap], "routers": 2, "log_requests": False}) as started:
        try:
            yield started
        finally:
            print(started.process.output()[-6000:])


def test_probes_lists_and_metrics_wake_nothing(server):
    for route in ("/health", "/ready", "/v1/models", "/v1/models/nap", "/metrics", "/workers"):
        assert server.http.get(route).status_code == 200
    assert states(server) == {"chat": "ready", "nap": "sleeping"}
    assert not server.workers("nap")


def test_a_model_wakes_at_a_request_and_sleeps_when_idle(server, expected):
    assert ask(server, "nap") == expected[1]
    wait_for(lambda: states(server)["nap"] == "sleeping")
    assert not server.workers("nap")


def test_a_load_that_fails_says_why_and_leaves_the_old_model_serving(server, folders, expected):
    before = server.workers("chat")[0]["id"]
    missing = load(server, "chat", str(Path(folders[1]).parent))
    assert missing.status_code == 400 and "has no config.json" in missing.text
    failed = load(server, "chat", folders[1], quantization="q1_9")
    assert failed.status_code == 400 and "q1_9" in failed.text
    assert ask(server, "chat") == expected[0]
    assert [worker["id"] for worker in server.workers("chat")] == [before]


def test_a_replacement_takes_over_without_a_failed_or_mixed_answer(server, folders, expected):
    routers = server.routers()
    seen = []
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(load, server, "chat", folders[1])
        wait_for(lambda: seen.append(ask(server, "chat")) or loading.done())
    assert loading.result().status_code == 200, loading.result().text
    assert seen[0] == expected[0] and set(seen) <= set(expected)
    assert {ask(server, "chat") for _ in range(10)} == {expected[1]}
    wait_for(lambda: len(server.http.get("/models").json()["data"]) == 2)
    assert server.routers() == routers


def test_the_table_outlives_the_routers(server, expected):
    before = server.workers("chat")[0]["id"]
    server.restart_routers()
    assert {ask(server, "chat") for _ in range(6)} == {expected[1]}
    assert server.workers("chat")[0]["id"] == before


def test_the_command_lists_unloads_and_reports_a_refusal(server):
    def run(*words):
        return CliRunner().invoke(app, ["models", "--url", server.url, *words])

    assert re.search(r"^chat +model +ready +1 ", run().output, re.MULTILINE)
    refused = run("load", "org/name", "kv_cache_gb=-1")
    assert refused.exit_code == 1 and "kv_cache_gb is -1" in refused.output
    assert run("unload", "chat").output == "Unloaded chat.\n"
    assert server.http.post("/v1/completions", json=body("chat")).status_code == 404


def test_sighup_takes_in_the_configs_models_and_survives_a_mistake(server, folders):
    file = Path(server.process.popen.args[-1])

    def reread(text, said):
        file.write_text(text)
        server.process.popen.send_signal(signal.SIGHUP)
        wait_for(lambda: said in server.process.output())

    reread("modles: []", "the config was not applied: unknown key 'modles'")
    later = {"model": folders[0], "served_model_name": "later", "on_demand": True} | SMALL
    reread(json.dumps({"models": [later]}), "finished reading the config")
    assert "`routers` has changed" in server.process.output()
    wait_for(lambda: states(server) == {"later": "sleeping"})
