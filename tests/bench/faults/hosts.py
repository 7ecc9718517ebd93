"""Serves tiny models on three network namespaces, and compares every answer bit for bit.

`features` runs routing, peers' transfers, split prefill, ranks, stages and a model's replacement,
under TLS. `scaling` scales to a latency goal. `faults` streams through partitions and losses of
nodes. `short` is the test suite's part. Frames between hosts take 1 ms, and 0.5% are lost.

`speed` loses none, and times one stream of a real model on two stages and on two ranks, with a host
for each process. All parts need root.
"""

import argparse
import json
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count, cycle, islice
from pathlib import Path
from threading import Event

from prefixserve.deploy.cli.config import application, load

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.certificates import issue
from support.cluster import START_TIMEOUT_S, Endpoint, wait_for
from support.hosts import FIRST, HEAD, HOSTS, SECOND, RayHosts, address, run_isolated

PORT = 8000
KEY = "hosts"
MODEL = {
    "kv_cache_gb": 0.05,
    "threads": 1,
    "cpus_per_worker": 1,
    "speculation": {"drafter": "none"},
}
LONG_ANSWER = 1500
# KV is fetched only if that beats computing it, so `features` and `scaling` need dearer tokens.
WIDE = {"intermediate_size": 8192}
STARTED_S = time.monotonic()


def say(*words):
    print(f"{time.monotonic() - STARTED_S:4.0f} s:", *words, flush=True)


def prompt(number, tokens):
    return [3 + (position * (number + 1) + number // 250) % 251 for position in range(tokens)]


class Fleet:
    """A server on the hosts, with `tiny` on two workers, and a client of it."""

    def __init__(self, hosts, model, cpus=1, env=None, proxy=False, routing=None, **settings):
        self.hosts = hosts
        config, _ = load(None, None, [f"host={'0.0.0.0' if proxy else address(HEAD)}"])
        disk = {"kv_disk": {"path": str(hosts.own_folder / "kv")}}
        entry = {"model": model, "served_model_name": "tiny", "workers": 2} | MODEL | disk
        entry |= settings
        self._workers = entry["workers"]
        application(config)["args"] = {"models": [entry], "failover": {"worker_wait_s": 200}}
        application(config)["args"]["routing"] = routing or {}
        application(config)["runtime_env"] = {"env_vars": {"HOME": str(Path.home())}}
        if proxy:
            config["proxy_location"] = "HeadOnly"
        hosts.set(delay_s=0.001, loss=0.005)
        hosts.serve(config, cpus, {"PREFIXSERVE_ADMIN_KEY": KEY} | (env or {}))
        self.endpoint = Endpoint(PORT, KEY, address(HEAD))
        wait_for(lambda: hosts.check_head() or self.endpoint.is_ready(), START_TIMEOUT_S)
        self.wait_until_whole()
        say("serving")

    def hosts_of(self, name="tiny"):
        return sorted(map(self.hosts.host_of, self.endpoint.workers(name)))

    def wait_until_whole(self):
        wait_for(lambda: len(self.endpoint.workers("tiny")) == self._workers, START_TIMEOUT_S)

    def answer(self, tokens, max_tokens=24, name="tiny", begun=None):
        """The text and logprobs of a sampled stream. `begun` is set at its first piece."""
        body = {"model": name, "prompt": tokens, "max_tokens": max_tokens, "seed": 0}
        body |= {"stream": True, "ignore_eos": True, "logprobs": 1}
        text, logprobs = "", []
        with self.endpoint.http.stream("POST", "/v1/completions", json=body, timeout=300) as reply:
            assert reply.status_code == 200, reply.read()
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    assert "error" not in event, event
                    text += event["choices"][0]["text"]
                    logprobs += (event["choices"][0]["logprobs"] or {}).get("token_logprobs", [])
                    if begun:
                        begun.set()
        assert len(logprobs) == max_tokens
        return text, logprobs

    def answers(self, prompts, max_tokens=24, name="tiny"):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda each: self.answer(each, max_tokens, name), prompts))

    @contextmanager
    def streaming(self, prompts, expected, name="tiny"):
        """Enter once each stream has begun, and check at the end that each is as expected."""
        begun = [Event() for _ in prompts]
        with ThreadPoolExecutor(len(prompts)) as pool:
            streams = [
                pool.submit(self.answer, each, LONG_ANSWER, name, event)
                for each, event in zip(prompts, begun, strict=True)
            ]
            wait_for(lambda: all(map(Event.is_set, begun)) or any(s.done() for s in streams))
            yield
            assert [stream.result() for stream in streams] == expected

    def loaded_tokens(self, tier, name="tiny"):
        return sum(worker["tiers"][tier]["hit_tokens"] for worker in self.endpoint.workers(name))

    def failovers(self):
        return int(self.endpoint.metric("failovers_total", model="tiny"))

    def post(self, path, **body):
        reply = self.endpoint.http.post(path, json=body, timeout=300)
        assert reply.status_code == 200, reply.text

    @contextmanager
    def serving(self, name, model, **settings):
        self.post("/models/load", model=model, served_model_name=name, **MODEL, **settings)
        yield
        self.post("/models/unload", model=name)


STREAMS = [prompt(number, 200) for number in range(3)]


def short(hosts, options):
    """Both hosts serve. One is cut off, its streams move, and it returns with its cache."""
    fleet = Fleet(hosts, options.model, routing={"policy": "round_robin"})
    expected = fleet.answers(STREAMS, LONG_ANSWER)
    before = {worker["id"] for worker in fleet.endpoint.workers()}
    assert fleet.hosts_of() == [FIRST, SECOND]
    hosts.isolate(SECOND)  # before the router can know, so that it sends some of the streams there
    with fleet.streaming(STREAMS, expected):
        wait_for(lambda: fleet.hosts_of() == [FIRST])
        hosts.heal()
    fleet.wait_until_whole()
    assert fleet.failovers() and fleet.answers(STREAMS, LONG_ANSWER) == expected
    kept = before == {worker["id"] for worker in fleet.endpoint.workers()}
    say(f"{fleet.failovers()} streams moved; the worker was {'kept' if kept else 'replaced'}")


def features(hosts, options):
    tls = issue(hosts.folder / "tls", *map(address, HOSTS)) | {"RAY_USE_TLS": "1"}
    fleet = Fleet(hosts, options.model, cpus=2, env=tls)
    assert fleet.hosts_of() == [FIRST, SECOND]
    prompts = [prompt(number, 1800) for number in range(10, 14)]
    expected = fleet.answers(prompts)
    cached = fleet.endpoint.metric("cached_tokens_total")
    assert [fleet.answer(each) for each in prompts] == expected
    assert fleet.endpoint.metric("cached_tokens_total") - cached >= 4 * 1700
    assert all(any(hosts.folder_of(host).glob("kv/*")) for host in (FIRST, SECOND))
    say("routing: each prompt found its cache, and each host has its own disk tier")

    assert fleet.answers(prompts[:1] * 12, 200) == [fleet.answer(prompts[0], 200)] * 12
    fetched = fleet.loaded_tokens("peer")
    assert fetched
    say(f"peers: a burst on one prefix fetched {fetched} tokens")

    layouts = {
        "split": {"prefill_workers": 1},
        "ranks": {"tensor_parallel_size": 2},
        "stages": {"pipeline_parallel_size": 2},
    }
    for name in options.layouts:
        # Each host has one free CPU, so the model's two processes are on different hosts.
        with fleet.serving(name, options.model, **layouts[name]):
            wait_for(lambda name=name: len(fleet.hosts_of(name)) == 1 + (name == "split"))
            assert fleet.answers(prompts, name=name) == expected
            fetched = fleet.loaded_tokens("peer", name)
            assert bool(fetched) == (name == "split")
            say(f"{name}: the same bits, with {fetched} tokens fetched from a peer")

    long_expected = fleet.answers(STREAMS, LONG_ANSWER)
    done = Event()

    def keep_asking():
        answers = []
        while not done.wait(0.5):
            answers.append(fleet.answer(prompts[0]))
        return answers

    with ThreadPoolExecutor(1) as pool, fleet.streaming(STREAMS, long_expected):
        asked = pool.submit(keep_asking)
        try:
            fleet.post(
                "/models/load", model=options.other, served_model_name="tiny", workers=2, **MODEL
            )
        finally:
            done.set()
    new = fleet.answer(prompts[0])
    assert new != expected[0] and all(each in (expected[0], new) for each in asked.result())
    say(f"replacement: each of {len(asked.result())} answers was wholly of one model")


def scaling(hosts, options):
    """Load adds a worker, which warms up. When the load ends, the one with less to lose leaves."""
    goal = {"max_workers": 2, "ttft_goal_s": 0.5, "downscale_delay_s": 10}
    fleet = Fleet(hosts, options.model, workers=1, autoscaling=goal)
    [first] = fleet.endpoint.workers()
    shared, suffixes = prompt(0, 1024), (prompt(number, 500) for number in count(1))
    while len(fleet.endpoint.workers()) == 1:
        fleet.answers([shared + next(suffixes) for _ in range(3)])
    wait_for(lambda: not any(worker["warming"] for worker in fleet.endpoint.workers()))
    warmed = fleet.loaded_tokens("peer")
    assert warmed >= len(shared) and fleet.hosts_of() == [FIRST, SECOND]
    say(f"a second worker started, and fetched {warmed} tokens before its first request")
    [kept] = wait_for(lambda: len(workers := fleet.endpoint.workers()) == 1 and workers, 300)
    assert kept["id"] == first["id"] and not fleet.failovers()
    say("the second worker left, as it had done less")


def faults(hosts, options):
    fleet = Fleet(hosts, options.model, proxy=options.proxy)
    expected = fleet.answers(STREAMS, LONG_ANSWER)

    def noticed(workers=1):
        wait_for(lambda: len(fleet.endpoint.workers()) <= workers)

    def cut_off(host):
        hosts.isolate(host)
        noticed()

    def deaf(host):
        hosts.set(cut=[(HEAD, host)])
        noticed()

    def mute(host):
        hosts.set(cut=[(host, HEAD)])
        noticed()

    def apart(_):
        hosts.set(cut=[(FIRST, SECOND), (SECOND, FIRST)])
        assert fleet.answers(STREAMS[:1] * 6, LONG_ANSWER) == expected[:1] * 6

    def both_cut_off(_):
        hosts.isolate(FIRST, SECOND)
        noticed(0)

    def cut_off_for_long(host):
        hosts.isolate(host)
        time.sleep(options.long_s)

    def powered_off(host):
        hosts.power_off(host)
        noticed()
        hosts.heal()
        hosts.boot(host)

    kinds = [cut_off, deaf, powered_off, mute, apart, both_cut_off, cut_off_for_long]
    kinds = [kind for kind in kinds if kind.__name__ in (options.kinds or [kind.__name__])]
    plan = zip(count(1), cycle(kinds), cycle((FIRST, SECOND)))
    for number, fault, host in islice(plan, options.faults):
        moved = fleet.failovers()
        before = {worker["id"] for worker in fleet.endpoint.workers()}
        with fleet.streaming(STREAMS, expected):
            fault(host)
            hosts.heal()
            healed_s = time.monotonic()
        fleet.wait_until_whole()
        whole_s = time.monotonic() - healed_s
        replaced = len({worker["id"] for worker in fleet.endpoint.workers()} - before)
        say(
            f"{number}. {fault.__name__}: the same bits; {fleet.failovers() - moved} moves; "
            f"whole after {whole_s:.0f} s; {replaced} workers replaced"
        )
    wait_for(lambda: not any(worker["blocks_used"] for worker in fleet.endpoint.workers()))


def speed(hosts, options):
    hosts.set(delay_s=0.001)
    command = [sys.executable, Path(__file__).resolve().parents[1] / "cpu" / "pipeline.py"]
    command += ["--arms", "stages", "tensor", "--work", "stream", "--host", address(FIRST)]
    command += ["--follower-prefix", shlex.join(hosts.prefix(SECOND))]
    command += ["--model", options.model] if options.model else []
    subprocess.check_call([*hosts.prefix(FIRST), *command])


def main():
    run_isolated()
    parts = {part.__name__: part for part in (short, features, scaling, faults, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", help="a folder; by default a tiny random model is made")
    parser.add_argument("--other", help="the model that replaces it in `features`")
    parser.add_argument("--layouts", nargs="*", default=["split", "ranks", "stages"])
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--kinds", nargs="+", help="of faults; by default all, in turn")
    parser.add_argument("--long-s", type=float, default=80, help="until Ray has given a node up")
    parser.add_argument("--proxy", action="store_true", help="go through Serve's proxy")
    options = parser.parse_args()
    with RayHosts() as hosts:
        if not options.model and options.part != "speed":
            from support.checkpoints import save_tiny_model  # which imports torch

            fields = WIDE if options.part in ("features", "scaling") else {}
            options.model = save_tiny_model(hosts.folder / "model", **fields)
            options.other = save_tiny_model(hosts.folder / "other", seed=2)
        parts[options.part](hosts, options)


if __name__ == "__main__":
    main()
