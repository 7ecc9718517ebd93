"""Plain `serve run`, through Serve's proxy, on a cluster of two nodes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event

import pytest

from prefixserve.deploy.cli.config import application, load
from support.cluster import START_TIMEOUT_S, Endpoint, free_port, wait_for
from support.nodes import Nodes


@contextmanager
def traffic(endpoint, clients):
    """Streams, one after another from each client. All must succeed, with the same text."""
    done = Event()

    def stream_texts():
        texts = set()
        while not (done.is_set() and texts):
            options = {"max_tokens": 400, "seed": 0, "extra_body": {"ignore_eos": True}}
            chunks = endpoint.client.completions.create(
                model="tiny", prompt="Hello", stream=True, **options
            )
            texts.add("".join(chunk.choices[0].text for chunk in chunks))
        return texts

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(stream_texts) for _ in range(clients)]
        try:
            yield
        finally:
            done.set()
    assert len(set.union(*(client.result() for client in running))) == 1


@pytest.mark.ray
def test_workers_come_and_go_with_the_load_and_with_a_node_and_no_request_fails(tiny_model):
    endpoint = Endpoint(free_port())
    scaling = "{max_workers: 2, target_requests: 1.5, upscale_delay_s: 0, downscale_delay_s: 2}"
    overrides = "served_model_name=tiny workers=1 cpus_per_worker=1 kv_cache_gb=0.05 encoders=[]"
    config, _ = load(
        None, tiny_model, [*overrides.split(), f"port={endpoint.port}", f"autoscaling={scaling}"]
    )
    config["proxy_location"] = "HeadOnly"
    application(config)["runtime_env"] = {"env_vars": {"HOME": str(Path.home())}}

    def is_busy_on_two_nodes():
        return len({w["node"] for w in endpoint.workers() if w["requests_running"]}) == 2

    with Nodes() as nodes:
        nodes.serve_run(config)
        wait_for(endpoint.is_ready, START_TIMEOUT_S)
        [first] = endpoint.workers()
        nodes.add()
        with traffic(endpoint, 1):
            with traffic(endpoint, 12):
                wait_for(is_busy_on_two_nodes)
            wait_for(lambda: len(endpoint.workers()) == 1)
            assert endpoint.metric("failovers_total") == 0
            with traffic(endpoint, 12):
                wait_for(is_busy_on_two_nodes)
                nodes.remove()
                wait_for(lambda: [w["node"] for w in endpoint.workers()] == [first["node"]])
