import asyncio
from dataclasses import replace

import pytest

from prefixserve.workers.common.protocol.errors import RequestError, Unavailable
from prefixserve.workers.common.protocol.messages import VERSION, Generate
from prefixserve.workers.common.protocol.outputs import Output
from prefixserve.workers.common.protocol.requests import Beams
from prefixserve.workers.common.transport import link
from support.fake_fleet import FakeFleet, answer, request, text_of, until

pytestmark = pytest.mark.anyio


async def lose_after(fleet, steps):
    name = await fleet.holder()
    fleet.engines[name].step(steps)
    await fleet.kill(name)


@pytest.mark.parametrize("steps", [0, 1, 3])
@pytest.mark.parametrize("fields", [{"n": 2}, {"beams": Beams(4)}], ids=["samples", "beams"])
async def test_an_answer_survives_two_lost_workers_and_is_counted_once(fields, steps):
    asked = request(max_tokens=9, **fields)
    async with FakeFleet(workers=3) as fleet:
        stream = await fleet.router.generate(asked, None)
        await lose_after(fleet, steps)
        await lose_after(fleet, 2)
        output = await fleet.finish(stream)
        for delta in output.deltas:
            assert delta.token_ids == answer(asked, delta.index)
            assert delta.text == text_of(delta.token_ids)
        assert fleet.count("failovers_total") == 2
        assert fleet.count("prompt_tokens_total") == 3
        assert fleet.count("generation_tokens_total") == 9 * asked.n


async def test_a_beam_search_that_comes_out_differently_is_an_error():
    async with FakeFleet() as fleet:
        stream = await fleet.router.generate(request(beams=Beams(4)), None)
        await lose_after(fleet, 2)
        fleet.engines[await fleet.holder()].quirk = 1
        with pytest.raises(RequestError, match="differently"):
            await fleet.finish(stream)
        await until(fleet.is_idle)


async def test_a_worker_that_falls_silent_loses_its_requests():
    async with FakeFleet() as fleet:
        stream = await fleet.router.generate(request(), None)
        frozen = fleet.engines.pop(stream.worker_id)
        frozen.step(2)
        del fleet.addresses[stream.worker_id]
        fleet.servers[stream.worker_id]._heartbeat.cancel()
        assert (await fleet.finish(stream)).deltas[0].token_ids == answer(request())


async def test_a_request_that_an_engine_gives_back_is_moved():
    async with FakeFleet() as fleet:
        stream = await fleet.router.generate(request(), None)
        engine = fleet.engines[stream.worker_id]
        engine.step(2)
        engine.deliver([Output(engine.jobs.popitem()[0], finished=True, error=Unavailable("x"))])
        assert (await fleet.finish(stream)).deltas[0].token_ids == answer(request())


async def test_a_lost_worker_gets_no_credit_for_what_it_held():
    async with FakeFleet() as fleet:
        stream = await fleet.router.generate(request(prompt=range(64)), None)
        await fleet.finish(stream)
        await until(lambda: len(fleet.router.balancer.index) == 4)
        await fleet.kill(stream.worker_id)
        assert len(fleet.router.balancer.index) == 0


async def test_a_request_that_kills_workers_is_stopped_after_three():
    async with FakeFleet(workers=5) as fleet:
        stream = await fleet.router.generate(request(), None)
        for _ in range(3):
            await lose_after(fleet, 0)
        with pytest.raises(Unavailable, match="loss of 3 workers"):
            await fleet.finish(stream)
        assert len(fleet.router.fleet.ready) == 2


async def test_even_a_request_that_makes_progress_moves_only_so_often():
    async with FakeFleet(workers=4, failover={"max_moves": 1}) as fleet:
        stream = await fleet.router.generate(request(), None)
        await lose_after(fleet, 1)
        await lose_after(fleet, 1)
        with pytest.raises(Unavailable, match="loss of 2 workers"):
            await fleet.finish(stream)


async def test_a_full_queue_does_not_refuse_a_moved_request():
    async with FakeFleet(max_running_sequences=1, max_waiting_requests=0) as fleet:
        streams = [await fleet.router.generate(request(name), None) for name in "ab"]
        await lose_after(fleet, 1)
        for stream in streams:
            assert (await fleet.finish(stream)).deltas[0].token_ids == answer(request())


async def test_with_no_worker_left_old_and_new_requests_fail_instead_of_hanging():
    async with FakeFleet(workers=1, failover={"worker_wait_s": 0.05}) as fleet:
        stream = await fleet.router.generate(request(), None)
        await lose_after(fleet, 1)
        assert not fleet.router.fleet.ready
        with pytest.raises(Unavailable, match="No worker"):
            await fleet.router.generate(request("new"), None)
        with pytest.raises(Unavailable, match="No worker"):
            await fleet.finish(stream)


async def test_a_worker_that_recovers_is_used_again():
    async with FakeFleet(workers=1) as fleet:
        stream = await fleet.router.generate(request(), None)
        await lose_after(fleet, 2)
        fleet.engines["w0"].alive = True
        assert (await fleet.finish(stream)).deltas[0].token_ids == answer(request())


async def test_a_draining_worker_finishes_its_requests_and_gets_no_more():
    async with FakeFleet() as fleet:
        stream = await fleet.router.generate(request(prompt=range(200)), None)
        stopping = asyncio.create_task(fleet.servers[stream.worker_id].stop(60))
        await until(lambda: len(fleet.router.fleet.ready) == 1)
        later = await fleet.router.generate(request("later", prompt=range(200)), None)
        assert later.worker_id != stream.worker_id
        await fleet.finish(stream)
        await stopping
        assert fleet.count("failovers_total") == 0


async def test_a_router_does_not_start_with_a_worker_that_hashes_differently():
    async with FakeFleet(workers=1) as fleet:
        fleet.addresses["w0"] = replace(fleet.addresses["w0"], fingerprint=b"other")
        with pytest.raises(RuntimeError, match="hashes blocks differently"):
            await fleet.add_router()


@pytest.mark.parametrize("version", [1, VERSION + 1])
async def test_a_worker_of_another_version_is_refused_by_name(version, monkeypatch, caplog):
    named = f"worker w1 speaks protocol {version}, but the router speaks protocol {VERSION};"
    async with FakeFleet(workers=1) as fleet:
        make_handshake, other = link.make_handshake, (version, "w1", b"any format")
        monkeypatch.setattr(
            link, "make_handshake", lambda own: make_handshake(own) if own else other
        )
        fleet.addresses["w1"] = None
        await until(lambda: named in caplog.text)
        assert (await fleet.finish(await fleet.router.generate(request(), None))).finished
        assert caplog.text.count(named) == 1
        del fleet.addresses["w0"]
        with pytest.raises(RuntimeError, match=named):
            await fleet.add_router()


async def test_a_worker_reads_nothing_from_a_stranger():
    async with FakeFleet(workers=1) as fleet:
        address = fleet.addresses["w0"]
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(bytes(len(address.router_secret)) + link.frame(Generate("r", request())))
        assert await reader.read() == b""
        writer.close()
        assert fleet.is_idle()


async def test_a_report_larger_than_the_sockets_buffer_arrives_whole_and_in_order():
    async with FakeFleet(workers=1) as fleet:
        stream = await fleet.router.generate(request(), None)
        fleet.engines["w0"].fresh = {bytes([n]) * 2**20 for n in range(20)}
        await asyncio.to_thread(fleet.engines["w0"].deliver, [])
        assert (await fleet.finish(stream)).deltas[0].token_ids == answer(request())
        assert len(fleet.router.balancer.index) == 20
