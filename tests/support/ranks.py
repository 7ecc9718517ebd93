"""Groups of real processes that start quickly, and what must be equal whatever their size."""

import multiprocessing
import os
import random
from functools import partial
from unittest import mock

import psutil
import torch

from prefixserve.configs.engine import EngineSettings
from prefixserve.workers.building import assembly
from prefixserve.workers.parallel import exchanges
from prefixserve.workers.parallel.commands import RankCommand
from prefixserve.workers.parallel.launching import RankLauncher
from prefixserve.workers.serving.follower import follow
from support.checkpoints import VOCABULARY
from support.configs import FULL, SLIDING
from support.engines import make_request, run
from support.fake_runner import FixedCosts

# Changes to `family_model`'s, where its few layers all share KV and so cannot be cut into stages.
CUTTABLE = {"gemma4_text small": {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3}}

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([assembly.__name__])  # so that torch is imported once


class ForkingLauncher(RankLauncher):
    """Followers that claim to be on another machine exchange over gloo."""

    def __init__(self, followers_machine=RankLauncher.machine, hang_timeout_s=60, life=follow):
        self.hang_timeout_s, self.processes = hang_timeout_s, []
        self._machine, self._life = followers_machine, life

    def start(self, join_info):
        self.processes.append(
            _Fork(target=self._life, args=(join_info, self._machine), daemon=True)
        )
        self.processes[-1].start()
        return self.processes[-1]


class _Fork(_FORKS.Process):
    def alive(self):
        return self.is_alive()


class ReportProcesses(RankCommand):
    """A command for both the engine and the ranks. Its result is every rank's process id."""

    def run(self, engine):
        engine.runner.leader.send(self)
        return engine.runner.leader.gather(os.getpid(), int)

    def run_on_follower(self, state):
        state.group.gather(os.getpid(), int)


def follow_with_test_commands(*arguments):
    """A follower that starts here has imported this module, and so knows its commands."""
    follow(*arguments)


def follow_in(folder):
    """A life for followers that find other files under a relative path."""
    return partial(_follow_in, folder)


def _follow_in(folder, *arguments):
    os.chdir(folder)
    follow(*arguments)


def splitting_sums():
    """Has ranks on any back end split their sums, as they do in the default GPU mode."""
    return mock.patch.object(exchanges, "_may_split_sums", lambda kernels: True)


def follow_splitting_sums(*arguments):
    with splitting_sums():
        follow(*arguments)


def gloo_for_nccl():
    return mock.patch.object(exchanges, "_nccl", exchanges._gloo)


def follow_over_gloo(*arguments):
    with gloo_for_nccl():
        follow(*arguments)


def is_gone(process):
    """`process` is psutil's. An orphan's zombie is for init to collect."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def engine_on(leader, model, kernels=None, costs=(), stages=1, **settings):
    """On one rank if `leader` is None. It times no steps, so drafts are the same on any."""
    defaults = {"device": "cpu", "threads": 1, "kv_cache_gb": 0.004, "max_step_tokens": 12}
    defaults |= {"model": str(model), "pipeline_parallel_size": stages}
    defaults["tensor_parallel_size"] = leader.size // stages if leader else 1
    with mock.patch.object(assembly, "calibrate", lambda *_: FixedCosts(*costs)):
        settings = EngineSettings(**defaults | settings)
        return assembly.build_engine(settings, kernels=kernels, leader=leader)


def all_logits(engine, **fields):
    """As logprobs: of a chunked prompt, and of two samples that fork from it."""
    prompt = random.Random(0).choices(range(3, VOCABULARY), k=35)
    fields |= {"logprobs": VOCABULARY, "prompt_logprobs": True}
    [output] = run(engine, make_request(prompt, 3, temperature=1.0, n=2, **fields))
    assert output.error is None and len(output.prefill.logprobs) == 34
    return output.prefill.logprobs, output.deltas


def logprob_table(engine, length=14, **fields):
    """Every token's logprob after each token of one prompt, to compare within rounding."""
    request = make_request(
        range(5, 5 + length), 1, logprobs=VOCABULARY, prompt_logprobs=True, **fields
    )
    [output] = run(engine, request)
    entries = [*output.prefill.logprobs, *output.deltas[0].logprobs]
    return torch.tensor([[value for _, value in sorted(entry.top)] for entry in entries])


def assert_equals_one_rank(leader, model, observe=all_logits, stages=1, **settings):
    expected = observe(engine_on(None, model, **settings))
    engine = engine_on(leader, model, stages=stages, **settings)
    assert observe(engine) == expected
    return engine
