"""Changes a server's models under traffic, and compares every answer with the model's own.

`changes` makes 20 adds, replacements and removals, with two routers and a worker kill.
`budget` asks six on-demand models at random, under a memory budget for two.
`room` wakes, updates, loads and replaces models under a budget that leaves no room to spare.
"""

import argparse
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.changing import (
    PROMPTS,
    SMALL,
    answers_alone,
    body,
    cached_tokens,
    load,
    save_variant,
    states,
)
from support.cluster import Server, kill, wait_for

# For each name, the variants that it takes in turn. None unloads it. Odd and even variants have
# different tokenizers.
PLANS = {
    "a": [1, 2, None, 3, 4, None, 5, None, 2, None],
    "b": [2, 3, None, 4, None, 1, 2, None, 5, None],
}
BUDGET_GB = 1.1


def streamed(server, name, prompt):
    """The text of a streamed answer, or else the status or the failure."""
    try:
        response = server.http.post("/v1/completions", json=body(name, prompt, stream=True))
    except httpx.TransportError as error:
        return type(error)
    if response.status_code != 200:
        return response.status_code
    events = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
    if any("error" in event for event in events):
        return 500
    return "".join(choice["text"] for event in events for choice in event["choices"])


@contextmanager
def repeating(*jobs):
    """Run each job again and again on a thread of its own."""
    done = threading.Event()

    def repeat(job):
        while not done.wait(0.1):
            job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        running = [pool.submit(repeat, job) for job in jobs]
        try:
            yield
        finally:
            done.set()
        for each in running:
            each.result()


def workers_gb(server):
    """The resident memory of each worker's process, by its id."""
    sizes = {}
    for process in server.process.family():
        with suppress(psutil.Error):
            if ":worker-" in "".join(process.cmdline()[:1]):
                sizes[process.pid] = process.memory_info().rss / 2**30
    return sizes


def changes(folders, expected, _):
    rng = random.Random(0)
    counts = Counter()
    # The variants that each name has had, and how many of the first of them are certainly gone.
    history = {"still": [0], "a": [0], "b": [None]}
    gone = dict.fromkeys(history, 0)
    models = [{"model": folders[0], "served_model_name": name} | SMALL for name in ("still", "a")]

    def ask(name):
        first, prompt = gone[name], rng.randrange(len(PROMPTS))
        answer = streamed(server, name, prompt)
        allowed = [
            404 if each is None else expected[each][prompt] for each in history[name][first:]
        ]
        outcome = "404 while unloaded" if answer == 404 else "right"
        counts[outcome if answer in allowed else f"WRONG: {name} gave {answer!r}"] += 1

    def follow_plan(name):
        for number, variant in enumerate(PLANS[name]):
            history[name].append(variant)
            if variant is None:
                response = server.http.post("/models/unload", json={"model": name})
            else:
                response = load(server, name, folders[variant])
            assert response.status_code == 200, response.text
            gone[name] = len(history[name]) - 1
            counts["changes"] += 1
            if (name, number) == ("a", 3):
                kill(server.workers(name)[0])
                counts["kills"] += 1
            time.sleep(1)

    settings = {"models": models, "routers": 2, "log_requests": False}
    with Server(settings | {"failover": {"worker_wait_s": 90}}) as server:
        streamed(server, "still", 0)
        before = [worker["id"] for worker in server.workers("still")], server.routers()
        asking = [lambda name=name: ask(name) for name in history]
        with repeating(*asking), ThreadPoolExecutor() as pool:
            list(pool.map(follow_plan, PLANS))
        after = [worker["id"] for worker in server.workers("still")], server.routers()
        usage = server.http.post("/v1/completions", json=body("still")).json()["usage"]
        print(dict(counts))
        print("The untouched model's worker, and the routers, are the same:", before == after)
        print("Its cached tokens:", usage["prompt_tokens_details"]["cached_tokens"])
        print("States:", states(server))


def budget(folders, expected, seconds):
    rng = random.Random(0)
    counts = Counter()
    peaks = Counter()
    seen = set()
    models = [
        {"model": folder, "served_model_name": f"m{number}", "on_demand": True} | SMALL
        for number, folder in enumerate(folders)
    ]

    def ask():
        number, prompt = rng.randrange(len(models)), rng.randrange(len(PROMPTS))
        answer = streamed(server, f"m{number}", prompt)
        is_right = answer == expected[number][prompt]
        counts[f"m{number} right" if is_right else f"WRONG: m{number} gave {answer!r}"] += 1

    def measure():
        sizes = workers_gb(server)
        seen.update(sizes)
        peaks["workers"] = max(peaks["workers"], len(sizes))
        peaks["GiB resident"] = max(peaks["GiB resident"], round(sum(sizes.values()), 2))

    settings = {"models": models, "routers": 2, "memory_gb": BUDGET_GB, "log_requests": False}
    with Server(settings) as server, repeating(measure), repeating(ask, ask, ask):
        time.sleep(seconds)
    print(dict(sorted(counts.items())))
    print(f"{len(seen)} workers started. Peaks, under {BUDGET_GB} GiB: {dict(peaks)}")


def room(folders, expected, _):
    def after_sleep():
        wait_for(lambda: states(server)["nap"] == "sleeping")
        return server

    def post(route, **fields):
        server.http.post(route, json=fields).raise_for_status()

    def replace_chat(**settings):
        """The load's status, the variants that answered meanwhile, and the most workers."""
        answers, workers = set(), set()
        with repeating(
            lambda: answers.add(streamed(server, "chat", 0)),
            lambda: workers.add(len(workers_gb(server))),
        ):
            status = load(server, "chat", folders[1], kv_host_gb=0.3, **settings).status_code
        answers.add(streamed(server, "chat", 0))
        variants = {texts[0]: number for number, texts in enumerate(expected)}
        return status, {variants.get(answer, answer) for answer in answers}, max(workers)

    def check(what, found, wanted):
        print("ok   " if found == wanted else "WRONG", what, found, flush=True)

    nap = {"on_demand": True, "idle_s": 0.5, "kv_disk": {"path": f"{folders[0]}-kv"}}
    models = [
        {"model": folders[0], "served_model_name": name} | SMALL | settings
        for name, settings in {"chat": {}, "nap": nap}.items()
    ]
    with Server({"models": models, "routers": 2, "memory_gb": 1.2}) as server:
        hits = [cached_tokens(after_sleep(), "nap") > 0 for _ in range(2)]
        check("A hit at the first waking, and at the second:", hits, [False, True])
        after_sleep()
        post("/update_weights?model=nap", weight_dir=folders[2])
        is_updated = streamed(after_sleep(), "nap", 0) == expected[2][0]
        check("A sleeping model takes an update, and wakes with it:", is_updated, True)
        statuses = [
            load(server, "extra", folders[3], on_demand=on_demand).status_code
            for on_demand in (False, True)
        ]
        check("Loading a resident model, and an on-demand one:", statuses, [400, 200])
        check("It answers:", streamed(server, "extra", 0) == expected[3][0], True)
        for name in ("nap", "extra"):
            post("/models/unload", model=name)
        wait_for(lambda: len(workers_gb(server)) == 1)
        failed = replace_chat(kv_cache_gb=1e-9)
        check("A replacement without room that fails:", failed, (400, {0}, 1))
        check("One that works:", replace_chat(), (200, {0, 1}, 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    trials = {trial.__name__: trial for trial in (changes, budget, room)}
    parser.add_argument("trial", choices=trials)
    parser.add_argument("--seconds", type=float, default=60, help="How long `budget` asks.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        variants = [save_variant(Path(root) / str(seed), seed) for seed in range(6)]
        answers = [answers_alone(folder) for folder in variants]
        assert all(len(set(texts)) == len(variants) for texts in zip(*answers, strict=True))
        trials[arguments.trial](variants, answers, arguments.seconds)
