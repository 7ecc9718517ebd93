"""A worker that is slow, but as fast as it has measured, is not taken for stalled."""

from threading import Event

import pytest

from prefixserve.workers.common.protocol.worker_info import Capacity
from prefixserve.workers.engine import loop as loop_module
from prefixserve.workers.engine.drafting.model import ModelDrafter
from prefixserve.workers.engine.loop import EngineLoop
from prefixserve.workers.engine.step_costs import StepCosts, StepWork
from prefixserve.workers.serving.links.generator_server import GeneratorServer
from support.engines import make_request, run
from support.fake_runner import FakeRunner, FixedCosts, fake_engine

CAPACITY = Capacity(4096, 256, 512, 2000, 16)
STALL_S = 30


class Device(StepCosts):
    """Its steps take exactly what these rates say."""

    def __init__(self, step_s, token_s, attention_s=0.0):
        self._rates = step_s, token_s, attention_s
        varied = (0, 0, 0), (1, 0, 0), (0, 900, 0), (0, 0, 900)
        works = [
            StepWork(tokens, *rest) for tokens in (1, 3, 6, 12, 40, 99, 999) for rest in varied
        ]
        super().__init__([(work, self.true_seconds(work)) for work in works])

    def true_seconds(self, work):
        step_s, token_s, attention_s = self._rates
        return step_s + token_s * work.tokens + attention_s * (work.pairs + work.context)

    def observe(self, work, seconds):
        pass


def hosted(device):
    engine = fake_engine(CAPACITY, costs=device)
    host = GeneratorServer(
        "w", engine.worker_info, lambda deliver: EngineLoop(engine, deliver), 9, STALL_S
    )
    return engine, host


def prompts(count, length, max_tokens):
    return [make_request([1] * length, max_tokens, salt=str(at)) for at in range(count)]


def steps_of(engine):
    return [
        StepWork(sum(len(chunk.tokens) for chunk in step.chunks), 0, *StepWork.of(step)[2:])
        for step in engine.runner.steps
    ]


@pytest.mark.parametrize(
    ("device", "load"),
    [
        pytest.param(Device(1.0, 0.1), (1, 1000, 1), id="a long prompt"),
        pytest.param(Device(0.1, 0.001, 5e-4), (1, 2000, 1), id="a deep context"),
        pytest.param(Device(1.0, 0.5), (80, 1, 12), id="many rows"),
        pytest.param(Device(0.1, 0.001, 5e-3), (60, 20, 120), id="rows with long contexts"),
    ],
)
def test_a_slow_devices_steps_end_within_the_stall_limit(device, load):
    unhosted, (engine, _) = fake_engine(CAPACITY, costs=device), hosted(device)
    answers = [[out.deltas for out in run(each, *prompts(*load))] for each in (unhosted, engine)]
    assert answers[0] == answers[1]
    assert max(map(device.true_seconds, steps_of(unhosted))) > STALL_S
    assert max(map(device.true_seconds, steps_of(engine))) < STALL_S


def test_a_fast_device_runs_the_same_steps_as_with_no_limit():
    device = Device(0.02, 0.003, 3e-7)  # a small model on two cores
    engines = fake_engine(CAPACITY, costs=device), hosted(device)[0]
    for engine in engines:
        run(engine, *prompts(2, 1500, 2), *prompts(256, 4, 4))
    assert steps_of(engines[0]) == steps_of(engines[1])


@pytest.mark.parametrize(
    ("token_s", "healthy_at_s", "stalled_at_s"), [(0.001, 29, 31), (1.0, 70, 300)]
)
def test_a_step_that_cannot_be_split_has_stalled_only_far_past_its_prediction(
    monkeypatch, token_s, healthy_at_s, stalled_at_s
):
    """One request's 64 samples decode together."""
    now_s, entered, thaw = 0, Event(), Event()
    monkeypatch.setattr(loop_module, "monotonic", lambda: now_s)
    engine, host = hosted(Device(0.1, token_s))
    submit, loop = engine.runner.submit, host._loop

    def hold_the_full_batch(step):
        if len(step.decodes) == 64:
            entered.set()
            thaw.wait(30)
        return submit(step)

    engine.runner.submit = hold_the_full_batch
    loop.submit(loop.prepare(make_request([1, 2], 100, temperature=1.0, n=64)))
    loop.start()
    try:
        assert entered.wait(30)
        now_s = healthy_at_s
        assert host.healthy
        now_s = stalled_at_s
        assert not host.healthy
    finally:
        thaw.set()
        loop.stop()


def test_a_slow_draft_model_catches_up_a_little_in_each_step():
    runner, device = FakeRunner(CAPACITY), Device(0.01, 0.1)
    engine = fake_engine(CAPACITY, [ModelDrafter(runner, CAPACITY, device)], FixedCosts(5.0))
    run(engine, *prompts(1, 400, 40))
    assert engine.stats.accepted_drafts
    assert max(device.true_seconds(StepWork.of(step)) for step in runner.steps) < 3
