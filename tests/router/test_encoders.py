"""Embeddings on the running server."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.cluster import ENCODER, kill, wait_for

LONG = "The river runs past the old mill and on to the sea. " * 15


def embed(cluster, texts):
    return cluster.client.embeddings.create(model=ENCODER, input=texts)


def busy_worker(cluster):
    return next((worker for worker in cluster.encoders() if worker["requests"]), None)


def test_concurrent_clients_get_their_own_vectors_and_the_counters_equal_their_usage(cluster):
    texts = [f"Note {i}: " + "word " * i for i in range(12)]
    expected = [item.embedding for item in embed(cluster, texts).data]
    names = "tokens_total", "request_duration_seconds_count", "batch_fill_ratio_count"
    before = [cluster.metric(f"encoder_{name}") for name in names]

    async def together():
        async with cluster.async_client() as client:
            calls = [client.embeddings.create(model=ENCODER, input=t) for t in [LONG * 2, *texts]]
            return await asyncio.gather(*calls, return_exceptions=True)

    refusal, *replies = asyncio.run(together())
    assert isinstance(refusal, openai.BadRequestError)
    assert "input[0] has 392 tokens, but the model takes at most 256" in refusal.message
    assert [reply.data[0].embedding for reply in replies] == expected
    tokens, answers, passes = (
        cluster.metric(f"encoder_{name}") - old for name, old in zip(names, before, strict=True)
    )
    assert tokens == sum(reply.usage.prompt_tokens for reply in replies)
    assert 1 <= passes <= answers == len(texts)


def test_work_stops_when_its_client_leaves(cluster):
    left = cluster.metric("encoder_requests_total", status="499")
    passes = cluster.metric("encoder_batch_fill_ratio_count")

    async def leave():
        async with cluster.async_client() as client:
            call = asyncio.create_task(client.embeddings.create(model=ENCODER, input=[LONG] * 2000))
            while not await asyncio.to_thread(busy_worker, cluster):
                assert not call.done()
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call

    asyncio.run(leave())
    wait_for(lambda: cluster.encoders() and not busy_worker(cluster))
    embed(cluster, "This answer reports the passes that ran.")
    assert cluster.metric("encoder_batch_fill_ratio_count") - passes < 250  # of 500
    assert cluster.metric("encoder_requests_total", status="499") == left + 1


def test_a_dead_workers_request_is_retried_and_counted_once(cluster):
    one = embed(cluster, LONG)
    tokens = cluster.metric("encoder_tokens_total")
    failovers = cluster.metric("encoder_failovers_total")
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(embed, cluster, [LONG] * 64)
        victim = wait_for(lambda: busy_worker(cluster))
        kill(victim)
        reply = pending.result()
    assert [item.embedding for item in reply.data] == [one.data[0].embedding] * 64
    assert cluster.metric("encoder_tokens_total") - tokens == 64 * one.usage.prompt_tokens
    assert cluster.metric("encoder_failovers_total") > failovers
    assert wait_for(cluster.encoders)[0]["pid"] != victim["pid"]
