import random
from types import SimpleNamespace

import pytest

from prefixserve.workers.common.protocol.errors import InvalidRequest
from prefixserve.workers.common.protocol.requests import Adapter
from prefixserve.workers.common.protocol.worker_info import Capacity
from prefixserve.workers.engine.drafting.drafter import DraftKind
from prefixserve.workers.engine.drafting.lookup import LookupDrafter, OutputHistory
from prefixserve.workers.engine.drafting.model import ModelDrafter
from support.engines import answer, make_request, run
from support.fake_runner import FakeRunner, FixedCosts, fake_engine

ROOMY = Capacity(400, 64, 512, 4000, 4)
PROMPT = [1, 2, 3]


class Scripted:
    """Drafts `script`, which starts after the prompt."""

    def __init__(self, script):
        self.script = script

    def propose(self, proposals, token_s):
        for proposal in proposals:
            for token in self.script[len(proposal.sequence.tokens) - len(PROMPT) :]:
                if not proposal.add(token, DraftKind("scripted", 0.5)):
                    break

    def forget(self, sequence):
        pass


def plain(max_tokens=60, **fields):
    return answer(fake_engine(ROOMY), PROMPT, max_tokens, **fields)


def steps_of(engine, max_tokens=60, **fields):
    before = engine.stats.steps
    [output] = run(engine, make_request(PROMPT, max_tokens, **fields))
    fields.pop("adapter", None)
    assert output.deltas[0] == plain(max_tokens, **fields)
    return engine.stats.steps - before, output


@pytest.mark.parametrize("limit", range(2, 9))
def test_a_stop_and_the_limit_in_one_accepted_run_end_it_as_without_drafts(limit):
    whole = plain()
    engine = fake_engine(ROOMY, [Scripted(whole.token_ids)])
    steps, output = steps_of(engine, limit, strings=(whole.text[:5][1:],), logprobs=1)
    assert steps == 1
    assert len(output.deltas[0].token_ids) == min(limit, 5)
    assert output.deltas[0].finish_reason == ("length" if limit < 5 else "stop")


def test_a_request_can_turn_drafts_off():
    engine = fake_engine(ROOMY, [Scripted(plain().token_ids)])
    assert steps_of(engine)[0] == 10
    assert steps_of(engine, speculative=False)[0] == 60


def on_a_device(monkeypatch, drafter, launch_s=0.1, device_s=1.0):
    """Return an engine and its made-up clock. A step is launched, and then runs on the device."""
    engine = fake_engine(ROOMY, [drafter])
    clock = SimpleNamespace(now_s=0.0, free_at_s=0.0, launches_s=iter(()))
    submit = engine.runner.submit

    def launch(step):
        pending = submit(step)
        clock.now_s += next(clock.launches_s, launch_s)
        ends_at_s = clock.free_at_s = max(clock.free_at_s, clock.now_s) + device_s

        def result():
            clock.now_s = max(clock.now_s, ends_at_s)
            return pending.result()

        return SimpleNamespace(result=result)

    engine.runner.asynchronous, engine.runner.submit = True, launch
    monkeypatch.setattr("prefixserve.workers.engine.engine.perf_counter", lambda: clock.now_s)
    return engine, clock


@pytest.mark.parametrize("useful", [False, True])
def test_a_device_waits_for_drafts_only_while_they_pay(useful, monkeypatch):
    right = plain(200).token_ids
    engine, _ = on_a_device(monkeypatch, Scripted(right if useful else []))
    engine.add(engine.prepare(make_request(PROMPT, 200)))
    tokens, overlapped = [], 0
    while not engine.idle:
        tokens += [token for output in engine.step() for token in output.deltas[0].token_ids]
        overlapped += len(engine.runner.queue)
    assert tokens == right
    assert engine.stats.steps < 50 if useful else overlapped > 100


def test_one_stall_stops_drafts_for_a_short_while_only(monkeypatch):
    engine, clock = on_a_device(monkeypatch, Scripted(plain(300).token_ids))
    clock.launches_s = iter([0.1, 0.1, 0.1, 1000.0])  # as when a kernel is compiled
    assert steps_of(engine, 300)[0] < 60


def test_drafts_lose_no_overlap_if_launching_takes_longer_than_the_device(monkeypatch):
    drafter = Scripted([])
    engine, _ = on_a_device(monkeypatch, drafter, launch_s=1.0, device_s=0.001)
    steps_of(engine, 20)
    drafter.script = plain().token_ids
    assert steps_of(engine)[0] <= 11


def test_a_prediction_is_tried_on_a_device_although_other_drafts_have_not_paid(monkeypatch):
    engine, _ = on_a_device(monkeypatch, LookupDrafter(), launch_s=0.9)
    steps_of(engine, 5, speculative=False)
    assert not engine.speculator.worth_waiting
    steps, output = steps_of(engine, 6, prediction=plain(6).token_ids)
    assert (steps, output.accepted_prediction_tokens) == (2, 4)


def test_drafts_shrink_to_fit_the_end_of_the_context():
    engine = fake_engine(Capacity(12, 1, 64, 3, 4), [Scripted(plain().token_ids)])
    assert steps_of(engine, 9)[0] == 2


@pytest.mark.parametrize(
    ("token_s", "buckets", "drafts"),
    [(0.2, (), 2), (0.2, (4,), 3), (0.2, (1, 4), 3), (0.2, (1, 16), 0), (0.05, (1, 4, 16), 3)],
)
def test_drafts_fill_a_graphs_bucket_and_open_a_larger_one_only_if_that_pays(
    token_s, buckets, drafts
):
    """The drafts' chances are 1/2, 1/4 and so on."""
    costs = FixedCosts(1 - token_s * min(buckets, default=1), token_s, buckets)
    engine = fake_engine(ROOMY, [drafter := Scripted([])], costs)
    engine.add(engine.prepare(make_request(PROMPT, 20)))
    engine.step()
    drafter.script = [1] * 9
    engine.step()
    assert engine.stats.drafts == drafts


def test_drafting_follows_measured_acceptance():
    right = plain(200).token_ids
    drafted = []
    for script in (right, [(token + 1) % 6 for token in right]):
        engine = fake_engine(ROOMY, [Scripted(script)], FixedCosts(1.0, 0.2))
        steps_of(engine, 200)
        drafted.append(engine.stats.drafts)
    assert drafted[0] > 150 and drafted[1] < 10


def test_drafting_stops_when_the_batch_is_bound_by_arithmetic():
    rng = random.Random(0)
    script = [token if rng.random() < 0.6 else (token + 1) % 6 for token in plain().token_ids]
    per_request = []
    for streams in (1, 60):
        engine = fake_engine(ROOMY, [Scripted(script)], FixedCosts(1.0, 0.1))
        run(engine, *(make_request(PROMPT, 60) for _ in range(streams)))
        per_request.append(engine.stats.drafts / streams)
    assert per_request[0] > 30 and per_request[1] < 2


def test_earlier_outputs_are_drafted_only_under_the_same_salt_and_adapter():
    def steps_after(**earlier):
        engine = fake_engine(ROOMY, [LookupDrafter(OutputHistory(1 << 20))], max_adapters=1)
        steps_of(engine, temperature=1.0, **earlier)
        return steps_of(engine, temperature=1.0)[0]

    assert steps_after() < 20
    assert steps_after(salt="another") > 40
    assert steps_after(adapter=Adapter("a", b"a", "")) > 40


def test_a_prediction_is_followed_and_realigned_after_an_edit():
    right = plain(120, temperature=1.0).token_ids
    prediction = (*right[:40], 5, 5, 5, 5, 5, 5, 5, *right[40:80], *right[84:])
    engine = fake_engine(ROOMY, [LookupDrafter()])
    steps, output = steps_of(engine, 120, temperature=1.0, prediction=prediction)
    assert steps < 40
    assert output.accepted_prediction_tokens > 80 and output.rejected_prediction_tokens > 0


def model_drafter(capacity=ROOMY, step_s=0.05):
    runner = FakeRunner(capacity)
    return runner, ModelDrafter(runner, capacity, FixedCosts(step_s))


def test_a_draft_model_shares_the_noise_so_that_samples_are_accepted():
    engine = fake_engine(ROOMY, [model_drafter()[1]])
    steps, _ = steps_of(engine, temperature=1.0, seed=7)
    assert engine.stats.accepted_drafts == engine.stats.drafts == 60 - steps
    assert steps < 16


def test_a_draft_model_stops_at_its_own_context_limit():
    runner, drafter = model_drafter(Capacity(20, 4, 64, 99, 4))
    assert 40 < steps_of(fake_engine(ROOMY, [drafter]))[0] < 60
    assert max(s.start + len(s.tokens) for step in runner.steps for s in step.chunks) <= 20


def test_a_draft_model_as_slow_as_the_target_is_never_run():
    runner, drafter = model_drafter(step_s=1.0)
    steps_of(fake_engine(ROOMY, [drafter]))
    assert runner.steps == []


def test_drafts_are_refused_inside_a_reasoning_block():
    right = plain(temperature=1.0).token_ids
    engine = fake_engine(ROOMY, [Scripted(right)], reasoning=(4, 5))
    steps_of(engine, temperature=1.0)
    seen = set()
    for step in engine.runner.steps:
        [chunk], [request] = step.chunks, step.sampling_requests
        so_far = (PROMPT + right)[: chunk.start + len(chunk.tokens) - request.drafts]
        inside = [token for token in (5, *so_far) if token >= 4][-1] == 4
        seen.add((inside, request.drafts > 0))
    assert {(True, False), (False, True)} <= seen and (True, True) not in seen


def test_the_greedy_strategy_refuses_a_temperature():
    with pytest.raises(InvalidRequest, match=r"temperature is 0\.5"):
        fake_engine(ROOMY, greedy_only=True).prepare(make_request(PROMPT, temperature=0.5))
