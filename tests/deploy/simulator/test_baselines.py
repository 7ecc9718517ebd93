from random import Random

import pytest

from prefixserve.deploy.simulator.baselines import make_policy
from support.routing import load, make_balancer, queue, report, routing_request


def balancer_of(name, **workers):
    return make_balancer(workers, make_policy(name, Random(0)))


def send(balancer, text, worker=None):
    reservation = balancer.reserve(routing_request(text), worker and [worker])
    balancer.release(reservation)
    return reservation.worker_id


def test_after_ray_follows_past_prompts_whatever_the_load_or_else_takes_the_emptiest():
    balancer = balancer_of("after_ray", x=("", load(waiting=99)), y="abc")
    send(balancer, "abc", "x")
    assert [send(balancer, text) for text in ("abz", "a" * 20)] == ["x", "y"]


@pytest.mark.parametrize(
    ("text", "requests", "chosen"), [("abz", 64, "x"), ("abz", 65, "y"), ("azzz", 1, "y")]
)
def test_after_sglang_follows_a_good_match_unless_the_load_is_far_apart(text, requests, chosen):
    balancer = balancer_of("after_sglang", x="", y="")
    send(balancer, "abc", "x")
    balancer.apply(report("x", load=load(running=requests)))
    assert send(balancer, text) == chosen


@pytest.mark.parametrize(
    ("name", "held", "its_load", "chosen"),
    [
        ("after_llm_d", "abcde", queue(10_000), "x"),
        ("after_llm_d", "abcd", queue(100), "y"),  # 2,048 of 2,660 tokens
        ("after_llm_d", "abcde", queue(400_000), "y"),
        ("after_lmetric", "abcde", queue(1200), "x"),  # (1200 + 100) * 2 against 2,660
        ("after_lmetric", "abcde", queue(1300), "y"),
        ("after_dynamo", "abcde", queue(2500), "x"),
        ("after_dynamo", "abcde", queue(2600), "y"),
    ],
)
def test_a_rule_weighs_a_match_against_a_queue(name, held, its_load, chosen):
    assert send(balancer_of(name, x=(held, its_load), y=""), "abcde") == chosen


def test_after_dynamo_counts_the_distinct_blocks_of_active_requests():
    balancer = balancer_of("after_dynamo", x="", y="")
    for text, worker in [("abc", "x"), ("abc", "x"), ("de", "y"), ("fg", "y")]:
        balancer.first_token(balancer.reserve(routing_request(text), [worker]))
    assert send(balancer, "z") == "x"
