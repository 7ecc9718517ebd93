"""What one tenant or one long prompt costs the others, on a live server with default settings."""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import numpy as np
import yaml

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import save_json
from support.cluster import Server, wait_for
from support.engines import REAL_MODEL

WEIGHTS = {"loud": 1, "quiet": 1, "light": 1, "heavy": 3}
WORKERS = 2
SHARED_TOKENS, OWN_TOKENS, ANSWER_TOKENS = 256, 128, 16  # of a busy tenant's requests
CLIENTS = 160  # of each saturating tenant: about 100 decode at once for the heavier, and more wait
QUIET_TOKENS = (20, 200)

rng = random.Random(0)


def tokens(count):
    return rng.choices(range(100, 40_000), k=count)


@asynccontextmanager
async def running(works):
    """Whatever joins the list is cancelled at the end too."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result


class Bench:
    def __init__(self, server, session):
        self.server, self.session = server, session
        self.statuses, self.gaps_s = Counter(), []

    async def ask(self, tenant, prompt, max_tokens=1):
        """The time to its first token; None if it was refused."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        url, key = f"{self.server.url}/v1/completions", {"x-api-key": f"key-of-{tenant}"}
        began = time.perf_counter()
        async with self.session.post(url, json=body, headers=key) as response:
            self.statuses[tenant, response.status] += 1
            assert response.status in (200, 429), await response.text()
            times = [time.perf_counter() async for _ in response.content.iter_any()]
        self.gaps_s += np.diff(times[:-1]).tolist()
        return times[0] - began if response.status == 200 else None

    async def settle(self):
        def is_idle():
            return not sum(map(self.server.metric, ("requests_running", "requests_waiting")))

        await asyncio.to_thread(wait_for, is_idle)

    async def passing(self, long_tokens):
        """Each worker has a long prompt, alone and then with its own tenant's short ones."""

        def longs():
            return asyncio.gather(*(self.ask("loud", tokens(long_tokens)) for _ in range(WORKERS)))

        alone_s, beside, shorts_s = await longs(), longs(), []
        while not (await asyncio.wait([beside], timeout=rng.uniform(0.5, 1.5)))[0]:
            shorts_s.append(await self.ask("loud", tokens(20)))
        return {
            "long_alone_s": np.mean(alone_s),
            "long_beside_s": np.mean(await beside),
            "short_s": shorts_s,
        }

    async def saturate(self, tenants, seconds):
        """Each of `tenants` keeps its clients busy, with a system prompt of its own."""

        async def client(tenant, shared):
            while True:
                await self.ask(tenant, shared + tokens(OWN_TOKENS), ANSWER_TOKENS)

        def usage():
            found = Counter()
            for sample in self.server.samples():
                if sample.name.startswith("prefixserve_tenant_") and "tokens" in sample.name:
                    found[sample.labels["tenant"], sample.name.split("_")[2]] += sample.value
            return time.perf_counter(), found

        pairs = [(tenant, tokens(SHARED_TOKENS)) for tenant in tenants]
        async with running(client(*pair) for _ in range(CLIENTS) for pair in pairs):
            await asyncio.sleep(seconds / 2)
            began, before = await asyncio.to_thread(usage)
            await asyncio.sleep(seconds)
            ended, after = await asyncio.to_thread(usage)
        await self.settle()
        used, names = after - before, set(tenants)
        prompt, cached = (sum(used[name, kind] for name in names) for kind in ("prompt", "cached"))
        return {
            "service_per_s": {
                name: (used[name, "prompt"] - used[name, "cached"] + 2 * used[name, "generation"])
                / (ended - began)
                for name in names
            },
            "requests_per_s": prompt / (SHARED_TOKENS + OWN_TOKENS) / (ended - began),
            "hit_rate": cached / max(1, prompt),
        }

    async def flood(self, capacity_per_s, seconds):
        """The quiet tenant is timed once the loud one's requests are being refused."""

        async def loud(tasks, shared):
            due = time.perf_counter()
            while True:
                due += rng.expovariate(10 * capacity_per_s)
                await asyncio.sleep(due - time.perf_counter())
                work = self.ask("loud", shared + tokens(OWN_TOKENS), ANSWER_TOKENS)
                tasks.append(asyncio.create_task(work))

        async def quiet(seconds, most_pause_s):
            times, end = {count: [] for count in QUIET_TOKENS}, time.perf_counter() + seconds
            while time.perf_counter() < end:
                for count, own in times.items():
                    await asyncio.sleep(rng.uniform(0, most_pause_s))
                    own.append(await self.ask("quiet", tokens(count)))
            return times

        idle_s = await quiet(seconds / 10, 0)
        async with running([]) as tasks:
            tasks.append(asyncio.create_task(loud(tasks, tokens(SHARED_TOKENS))))
            async with asyncio.timeout(120):
                while not self.statuses["loud", 429]:
                    await asyncio.sleep(0.1)
            self.gaps_s.clear()
            flooded_s = await quiet(seconds, 0.7)
        return {
            "idle_s": idle_s,
            "flooded_s": flooded_s,
            "step_s": np.median(self.gaps_s),
            "refused": {name: self.statuses[name, 429] for name in ("loud", "quiet")},
        }


async def passing(bench, arguments):
    result = await bench.passing(arguments.long_tokens)
    alone_s, beside_s, shorts_s = result.values()
    print(f"Long prompt: {alone_s:.1f} s alone, {beside_s:.1f} s beside {len(shorts_s)} short ones")
    for name, seconds in ("median", np.median(shorts_s)), ("worst", max(shorts_s)):
        print(f"  Short one, {name}: {seconds:.2f} s, {seconds / alone_s:.1%} of the long one's")
    return result


async def weights(bench, arguments):
    """One tenant's prompts of one length are served in the order of their arrival."""
    arms = {"in_order": ("light", "light"), "weighted": ("light", "heavy")}
    result = {arm: [] for arm in arms}
    for arm in (*arms, *reversed(arms)):
        result[arm].append(run := await bench.saturate(arms[arm], arguments.seconds))
        rates = {name: round(rate) for name, rate in sorted(run["service_per_s"].items())}
        print(f"{arm}: service a second {rates}, hit rate {run['hit_rate']:.0%}", flush=True)
    return result


async def flood(bench, arguments):
    capacity = await bench.saturate(("loud", "loud"), arguments.seconds / 2)
    result = await bench.flood(capacity["requests_per_s"], 2 * arguments.seconds)
    print(f"Flood: 429s {result['refused']}, step {result['step_s']:.2f} s")
    for count in QUIET_TOKENS:
        served_s = list(filter(None, result["flooded_s"][count]))
        idle_s, p90_s = np.median(result["idle_s"][count]), np.percentile(served_s, 90)
        print(f"  {count} tokens: {idle_s:.3f} s idle, p90 of {len(served_s)} {p90_s:.3f} s")
    return result


PARTS = {part.__name__: part for part in (passing, weights, flood)}


async def measure(server, arguments):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        bench, results = Bench(server, session), {}
        await asyncio.gather(*(bench.ask("loud", tokens(600), 4) for _ in range(WORKERS)))
        for name in arguments.parts:
            results[name] = await PARTS[name](bench, arguments)
            save_json(arguments.json, results)
            await bench.settle()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--long-tokens", type=int, default=8000)
    parser.add_argument("--seconds", type=float, default=30, help="Of each saturated run.")
    parser.add_argument("--json", help="Where to save the results.")
    arguments = parser.parse_args()

    tenants = [{"name": k, "keys": f"key-of-{k}", "weight": v} for k, v in WEIGHTS.items()]
    with tempfile.NamedTemporaryFile("w") as file:
        yaml.safe_dump({"tenants": tenants}, file)
        settings = {"models": [{"model": arguments.model, "workers": WORKERS}]}
        with Server(settings | {"api": {"access": {"tenants_file": file.name}}}) as server:
            asyncio.run(measure(server, arguments))


if __name__ == "__main__":
    main()
