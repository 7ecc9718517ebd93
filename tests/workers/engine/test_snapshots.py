"""Where recurrent state is kept, and that routers know it. Blocks have 4 tokens."""

import random
from dataclasses import replace

import pytest

from prefixserve.router.routing.balancer import Balancer
from prefixserve.router.routing.ledger import RoutingRequest
from prefixserve.router.routing.policies import predicted_time
from prefixserve.workers.common.protocol.errors import InvalidRequest
from prefixserve.workers.common.protocol.events import Report
from prefixserve.workers.common.protocol.requests import Beams
from prefixserve.workers.common.protocol.worker_info import Capacity
from prefixserve.workers.engine.drafting.lookup import LookupDrafter
from support.engines import make_request, merge, run
from support.fake_runner import SIZE, fake_engine


def engine_with(states=64, step_tokens=64, drafters=()):
    capacity = Capacity(999, 16, step_tokens, 999, 4, states=states, log_rows=16)
    return fake_engine(capacity, drafters)


def text(seed, length):
    return random.Random(seed).choices(range(SIZE), k=length)


def conversation(seed):
    """40 tokens of system prompt, and its own first token."""
    return make_request([*text("system", 40), seed, *text(seed, 29)], 3)


def cached(engine, *requests):
    return [output.prefill.cached_tokens for output in run(engine, *requests)]


def test_the_next_turn_resumes_where_the_template_said():
    engine, prompt = engine_with(), text(0, 60)
    run(engine, make_request(prompt, 30, stable_tokens=(22,)))
    assert cached(engine, make_request(prompt[:22] + text(1, 30))) == [20]


@pytest.mark.parametrize("fields", [{}, {"temperature": 1.0, "n": 3}, {"beams": Beams(3)}])
@pytest.mark.parametrize("trimmed", [0, 1, 4])
def test_the_next_turn_resumes_at_the_end_of_an_answer(fields, trimmed):
    engine, prompt = engine_with(states=16), text(0, 21)
    [output] = run(engine, make_request(prompt, 100, **fields))
    history = prompt + output.deltas[0].token_ids[: 100 - trimmed]
    assert cached(engine, make_request(history + text(1, 9))) >= [len(history) - 8]


def test_accepted_drafts_leave_snapshots_and_take_no_slot_each():
    prompt = text(0, 21)
    answer = run(engine_with(), make_request(prompt, 60))[0].deltas[0].token_ids
    engine = engine_with(drafters=[LookupDrafter(None)])
    run(engine, make_request(prompt, 60, prediction=tuple(answer)))
    assert engine.stats.accepted_drafts > 30
    for chunk in (step.chunks[0] for step in engine.runner.steps):
        assert all((chunk.start + count) % 4 == 0 for count, _ in chunk.state.snapshots)
    assert cached(engine, make_request(prompt + answer + text(1, 9))) == [80]


def test_a_shared_system_prompt_is_reused_from_the_third_conversation_on():
    engine = engine_with()
    assert [cached(engine, conversation(seed))[0] for seed in range(4)] == [0, 0, 40, 40]


@pytest.mark.parametrize("step_tokens", [16, 200])
def test_a_burst_computes_its_shared_prefix_once(step_tokens):
    engine = engine_with(step_tokens=step_tokens)
    assert cached(engine, *map(conversation, range(4))) == [0, 40, 40, 40]


def test_a_long_answer_does_not_flush_the_snapshots_of_others():
    engine = engine_with(states=10)
    run(engine, conversation(0))
    run(engine, make_request(text(1, 9), 300))
    assert cached(engine, conversation(0)) == [68]


def test_answers_in_progress_do_not_evict_where_their_chats_will_resume():
    engine, prompts = engine_with(states=14), [text(seed, 30) for seed in range(4)]
    run(engine, *(make_request(prompt, 60, stable_tokens=(22,)) for prompt in prompts))
    next_turns = [make_request(prompt[:22] + text("next", 9)) for prompt in prompts]
    assert cached(engine, *next_turns) == [20] * 4


def test_running_sequences_take_the_slots_of_all_snapshots():
    engine = engine_with(states=4)
    run(engine, conversation(0))
    run(engine, *(make_request(text(seed, 9), 20) for seed in range(6)))
    assert max(len(step.chunks) for step in engine.runner.steps) == 4
    assert engine.stats.preemptions == 0


def test_a_request_with_more_forks_than_slots_is_refused_at_the_door():
    engine = engine_with(states=6)
    engine.prepare(make_request([1], n=4))
    with pytest.raises(InvalidRequest, match=r"beam_width is 5, which needs 7 .* room for 6"):
        engine.prepare(make_request([1], beams=Beams(5)))


class Routed:
    """One engine behind a router's balancer, which hears of every step."""

    def __init__(self, engine):
        self.engine, self.balancer = engine, Balancer(predicted_time, 4)
        self.balancer.add_worker("w")
        self.report()

    def report(self):
        events = self.engine.scheduler.pool.drain_events()
        self.balancer.apply(Report("w", events, self.engine.load()))

    def serve(self, *requests):
        """Return the predicted hits, the actual ones, and the first answers."""
        engine, reservations, outputs = self.engine, {}, {}
        for request in requests:
            routing_request = RoutingRequest.of(
                request, engine.worker_info.identity, recurrent=True
            )
            reservations[request.id] = self.balancer.reserve(routing_request)
            engine.add(engine.prepare(request))
        while not engine.idle:
            stepped = engine.step()
            self.report()
            for output in stepped:
                self.balancer.first_token(reservations[output.request_id])
                if output.finished:
                    self.balancer.release(reservations[output.request_id])
            merge(outputs, stepped)
        return [
            (
                reservations[each.id].cached_tokens,
                outputs[each.id].prefill.cached_tokens,
                outputs[each.id].deltas[0].token_ids,
            )
            for each in requests
        ]


@pytest.mark.parametrize("states", [3, 12, 200])
def test_the_router_predicts_exactly_what_can_be_resumed(states):
    routed, rng = Routed(engine_with(states, step_tokens=16)), random.Random(states)
    histories, hits = [text("system", 30)], 0
    for turn in range(60):
        history = rng.choice(histories[-3:])
        prompt = history[: rng.choice([None, None, -3, 30])] + text(turn, rng.choice([0, 7]))
        [(predicted, actual, answer)] = routed.serve(make_request(prompt, rng.randint(1, 9)))
        assert predicted == actual
        histories.append(prompt + answer)
        hits += actual > 0
    assert hits > 10
    cache = routed.engine.scheduler.cache
    held = len(cache.blocks.published[0]) + len(cache.states.published[0])
    assert len(routed.balancer.index) == held


def test_the_router_credits_the_snapshots_that_prompts_in_flight_will_leave():
    routed = Routed(engine_with(step_tokens=16))
    routed.serve(conversation(0))
    burst = [conversation(1), conversation(2), replace(conversation(1), id="again")]
    assert [hits[:2] for hits in routed.serve(*burst)] == [(0, 0), (40, 40), (68, 68)]
