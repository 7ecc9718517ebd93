"""The dashboards and alerts, on a real Prometheus that scrapes a real cluster."""

import json
import math
import re
from collections import Counter
from contextlib import suppress
from string import Template

import pytest

from prefixserve.deploy.monitoring.dashboards import FOLDER
from support.cluster import ENCODER, wait_for
from support.prometheus import MONITORING, Prometheus, needs

pytestmark = needs("prometheus")

BOARDS = [json.loads(file.read_text()) for file in sorted(FOLDER.glob("*.json"))]
QUERIES = [
    (panel["title"], target["expr"])
    for board in BOARDS
    for panel in board["panels"]
    for target in panel.get("targets", ())
]
TOTALS = {
    "Requests": "requests_total",
    "Prompt tokens": "prompt_tokens_total",
    "Cached tokens": "cached_tokens_total",
    "Generated tokens": "generation_tokens_total",
    "Encoder tokens": "encoder_tokens_total",
}


def expand(query, model=".*", worker=".*"):
    """As Grafana would."""
    windows = {"__rate_interval": "10m", "__range": "1h"}
    return Template(query).substitute(windows, model=model, worker=worker)


def send_traffic(cluster):
    """The usage, by the titles of the panels that count it. Repeats give cache hits and drafts."""
    usage = Counter()
    for model in ("tiny", "other") * 3:
        reply = cluster.client.completions.create(
            model=model,
            prompt="Watch these words go by. " * 4,
            max_tokens=100,
            temperature=0,
            extra_body={"ignore_eos": True},
        )
        usage["Requests"] += 1
        usage["Prompt tokens"] += reply.usage.prompt_tokens
        usage["Cached tokens"] += reply.usage.prompt_tokens_details.cached_tokens
        usage["Generated tokens"] += reply.usage.completion_tokens
    vectors = cluster.client.embeddings.create(model=ENCODER, input=["One text", "and another"])
    usage["Encoder tokens"] += vectors.usage.total_tokens
    return usage


@pytest.fixture(scope="module")
def prometheus(cluster, tmp_path_factory):
    cluster.wait_for_workers("tiny", 2)
    with Prometheus(tmp_path_factory.mktemp("prometheus"), cluster.port) as running:
        running.wait_for_scrape()
        yield running


def eventually(measure, expected):
    """A scrape comes a moment after what it shows, and one that times out blanks every series."""
    with suppress(AssertionError):
        wait_for(lambda: measure() == expected, 30)
        return
    assert measure() == expected


def test_the_totals_grow_by_the_usage_of_the_clients(cluster, prometheus):
    def totals():
        return {title: sum(prometheus.values(expand(dict(QUERIES)[title]))) for title in TOTALS}

    before = Counter({title: cluster.metric(name) for title, name in TOTALS.items()})
    usage = send_traffic(cluster)
    assert all(usage[title] for title in TOTALS)
    eventually(totals, before + usage)


def test_every_query_of_every_panel_returns_data(cluster, prometheus):
    def blank():
        answers = [(title, prometheus.values(expand(query))) for title, query in QUERIES]
        return [title for title, values in answers if not any(map(math.isfinite, values))]

    send_traffic(cluster)
    eventually(blank, [])


def test_the_variables_offer_the_models_and_workers_and_narrow_the_panels(cluster, prometheus):
    def choices(variable, **chosen):
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        return set(prometheus.get(f"label/{label}/values", **{"match[]": expand(series, **chosen)}))

    workers = {worker["id"] for worker in cluster.workers("tiny")}
    for board in BOARDS:
        _, model, worker = board["templating"]["list"]
        assert choices(model) == {"tiny", "other", ENCODER}
        assert choices(worker, model="tiny") == workers
    running = expand(dict(QUERIES)["Running"], worker=min(workers))
    eventually(lambda: len(prometheus.values(running)), 1)
    absent = [(title, expand(query, model="absent")) for title, query in QUERIES]
    eventually(lambda: [title for title, query in absent if prometheus.values(query)], ["Refused"])


def test_the_alerts_read_series_that_exist_and_are_quiet_on_a_healthy_server(prometheus):
    def rules():
        return [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]

    eventually(lambda: {rule["health"] for rule in rules()}, {"ok"})
    for rule in rules():
        assert rule["state"] != "firing"
        for selector in re.findall(r"prefixserve_\w+(?:\{.*?\})?", rule["query"]):
            assert prometheus.get("series", **{"match[]": selector}), selector


def test_the_manual_lists_every_series(prometheus):
    docs = MONITORING.parents[1] / "docs"
    manual = "".join(
        (docs / f"{n}.md").read_text() for n in ("monitoring", "embeddings", "tenants")
    )
    names = [re.sub("^prefixserve_(encoder_)?", "", name) for name in prometheus.get("metadata")]
    assert names
    assert [name for name in names if not re.search(f"`{name}(_total)?`", manual)] == []
