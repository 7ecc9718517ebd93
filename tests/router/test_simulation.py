"""Two routers and their workers under seeded faults, in virtual time; and bugs that it must see."""

import asyncio
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from prefixserve.configs.settings import FailoverSettings
from prefixserve.router.dispatch import connection, dispatcher, transcript
from prefixserve.router.dispatch.dispatcher import FailoverState
from prefixserve.router.dispatch.telemetry.generation_metrics import GenerationMetrics
from prefixserve.router.routing.balancer import Balancer
from prefixserve.router.routing.index import PrefixIndex
from prefixserve.workers.cache.tiers.checksum import CHECKSUM_BYTES, PageChecksum
from prefixserve.workers.cache.tiers.tier_set import Pins
from prefixserve.workers.common.protocol.hashing import CacheIdentity
from prefixserve.workers.engine.scheduler.scheduler import Scheduler
from support.simulation.run import Violation, play, show, simulate

SCRIPT = Path(__file__).parents[1] / "bench" / "faults" / "fault_simulation.py"


def test_hundreds_of_kills_among_other_faults_alter_no_stream_blame_no_innocent_and_leak_nothing():
    counts = sum((simulate(seed, kills=50).counts for seed in range(6)), Counter())
    assert counts["stream moved"] > 50 and counts["stream given up after running alone"]

    stressed = sum((simulate(seed, 50, stress=True).counts for seed in range(6, 12)), Counter())
    assert stressed["stream moved"] > 50 and not any("given up" in kind for kind in stressed)
    counts += stressed
    assert counts["kill"] >= 600
    faults = "freeze", "partition", "slow link", "link reset", "drain", "stream cancelled"
    work = "preemption", "host load", "disk load", "peer load", "disk failure", "peer failure"
    assert [kind for kind in (*faults, *work) if not counts[kind]] == []


def test_a_seed_replays_event_for_event_in_another_process():
    command = [sys.executable, SCRIPT, "--replay", "7", "--kills", "20"]
    env = os.environ | {"PYTHONHASHSEED": "1"}
    replayed = subprocess.run(command, env=env, text=True, capture_output=True, check=True)
    assert replayed.stdout.splitlines() == list(map(show, simulate(7, kills=20).trace))


@pytest.mark.parametrize("seed", range(3))
def test_at_the_default_limits_a_request_that_crashes_workers_takes_three_and_fails_alone(seed):
    async def scenario(fleet, traffic):
        for number in range(9):
            traffic.send(poisoned=number == 1)

    counts = play(seed, scenario, FailoverSettings()).counts
    assert counts["crash by a request"] == 3 and counts["stream given up as poisoned"] == 1


async def first_suspects_worker(fleet, traffic):
    """Busy workers are killed until one has been sent a suspect."""
    for _ in range(12):
        traffic.send()
    while True:
        for worker in fleet.serving:
            if worker.server._quarantine.current is not None:
                return worker
        for worker in [each for each in fleet.serving if each.server.requests]:
            fleet.kill(worker)
        await asyncio.sleep(0.002)


async def drain_it_under_the_suspect(fleet, traffic):
    worker = await first_suspects_worker(fleet, traffic)
    while not worker.server._quarantine.current:
        await asyncio.sleep(0.002)
    fleet.drain(worker, grace_s=0)


async def stall_it_before_the_suspect_runs(fleet, traffic):
    worker = await first_suspects_worker(fleet, traffic)
    worker.loop.stall_now(8)


@pytest.mark.parametrize("scenario", [drain_it_under_the_suspect, stall_it_before_the_suspect_runs])
@pytest.mark.parametrize("seed", [0, 2, 7])
def test_a_suspect_is_not_blamed_for_a_loss_that_it_cannot_have_caused(scenario, seed):
    world = play(seed, scenario, FailoverSettings(stall_timeout_s=3))
    assert world.counts["stream moved"] and not any("given up" in kind for kind in world.counts)


def resumes_a_token_short(original):
    return lambda tokens, finished: original(tokens[:-1], finished)


def frees_only_finished_reservations(original):
    return lambda self, reservation, tokens=None: (
        tokens is None or original(self, reservation, tokens)
    )


def forgets_a_fork(original):
    def branch(self, seq_group, pairs):
        for parent, _ in pairs[1:2]:
            parent.table.fork()
        return original(self, seq_group, pairs)

    return branch


def ignores_the_salt(original):
    return lambda self, request: original(self, replace(request, salt=""))


def counts_a_move_as_a_token(original):
    return lambda self: self._counters["generation_tokens"].inc(100)


def always_blames(original):
    return True


def gives_up_early(original):
    return original - 1


def does_nothing(original):
    return lambda *_: None


def passes_any_page(original):
    return lambda *_: bytes(CHECKSUM_BYTES)


def never_gives_up(original):
    return 10**9


@pytest.mark.parametrize(
    ("owner", "name", "bug", "often", "symptom"),
    [
        (transcript, "Progress", resumes_a_token_short, None, "stream was altered"),
        (transcript._Choice, "skip_repeated", does_nothing, None, "stream was altered"),
        (connection, "SILENT_BEATS", never_gives_up, "vanish", "stream hangs|not come to rest"),
        (Balancer, "release", frees_only_finished_reservations, "reset_link", "has reservations"),
        (PrefixIndex, "evict", does_nothing, None, "index of router-.* is wrong"),
        (FailoverState, "reproduces_a_crash", always_blames, None, "told not to retry"),
        (dispatcher, "MAX_SUSPECTED_LOSSES", gives_up_early, None, "stream was lost"),
        (GenerationMetrics, "failover", counts_a_move_as_a_token, None, "tokens are miscounted"),
        (Scheduler, "branch", forgets_a_fork, None, "have no holders"),
        (Pins, "release", does_nothing, "drain", "have no holders"),
        (CacheIdentity, "hasher", ignores_the_salt, None, "in _read"),
        (PageChecksum, "checksum", passes_any_page, "garble_pages", "fake_runner.py|fake_tiers.py"),
    ],
)
def test_a_planted_bug_is_caught_and_its_seed_shows_it_again(
    monkeypatch, owner, name, bug, often, symptom
):
    monkeypatch.setattr(owner, name, bug(getattr(owner, name)))
    with pytest.raises(Violation, match=symptom) as caught:
        for seed in range(20):
            simulate(seed, kills=8, often=often)
    with pytest.raises(Violation) as again:
        simulate(seed, kills=8, often=often)
    assert again.value.trace == caught.value.trace
