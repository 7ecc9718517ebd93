import asyncio
import socket
import ssl

import httpx
import pytest
import uvloop
from ray.serve.config import HTTPOptions

from prefixserve.configs.api import ApiSettings
from prefixserve.router.api.app import create_app
from prefixserve.router.api.server.listener import Listener, bind
from prefixserve.workers.common.transport import link, tls
from prefixserve.workers.common.transport.codec import unpack
from prefixserve.workers.common.transport.link import frame
from prefixserve.workers.parallel.channel import Channel
from support.api_server import FixedOperations, generating_model
from support.certificates import issue, use_ray_tls
from support.fake_fleet import FakeFleet, answer, request
from support.scripted import Scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
def ray_tls(monkeypatch, tmp_path):
    use_ray_tls(monkeypatch, tmp_path)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_stream_fails_over_on_encrypted_links(ray_tls, run):
    async def scenario():
        async with FakeFleet() as fleet:
            asked = request(prompt=range(900))
            stream = await fleet.router.generate(asked, None)
            name = await fleet.holder()
            await asyncio.to_thread(fleet.engines[name].step, 2)
            await fleet.kill(name)
            assert (await fleet.finish(stream)).deltas[0].token_ids == answer(asked)

    run(scenario())


async def test_a_link_opens_only_with_a_certificate_of_the_cluster(ray_tls, monkeypatch, tmp_path):
    async with FakeFleet(workers=1) as fleet:
        at = fleet.addresses["w0"]
        way_in = at.host, at.port, at.router_secret, at.worker_secret
        _, writer = await link.connect(*way_in)
        assert writer.get_extra_info("ssl_object").version() == "TLSv1.3"
        writer.transport.abort()
        stranger = issue(tmp_path / "other")
        for changed in ("RAY_TLS_SERVER", "RAY_TLS_CA", "RAY_USE_TLS"):
            with monkeypatch.context() as patch, pytest.raises((EOFError, OSError)):
                for name, value in (stranger | {"RAY_USE_TLS": "0"}).items():
                    if name.startswith(changed):
                        patch.setenv(name, value)
                await link.connect(*way_in)


def test_a_missing_file_is_named(ray_tls, monkeypatch):
    monkeypatch.delenv("RAY_TLS_CA_CERT")
    with pytest.raises(ValueError, match="RAY_TLS_CA_CERT is None"):
        tls.context(server=True)


async def test_the_channel_of_two_ranks_is_encrypted(ray_tls):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
    with ends[0], ends[1]:
        for end in ends:
            end.settimeout(10)
        follower, leader = await asyncio.gather(
            *(asyncio.to_thread(Channel, end, server=end is ends[1]) for end in ends)
        )
        leader.send(frame("a secret prompt"))
        assert b"secret" not in ends[0].recv(999, socket.MSG_PEEK)
        assert unpack(follower.read_frame(), str) == "a secret prompt"
        messages = [None, "short", bytes(2**22)]
        sending = asyncio.create_task(
            asyncio.to_thread(list, map(follower.send, map(frame, messages)))
        )
        await asyncio.sleep(0.01)
        for message in messages:
            leader.await_message()
            assert unpack(leader.read_frame(), type(message)) == message
        await sending


async def test_the_router_serves_https(tiny_model, tmp_path):
    files = issue(tmp_path)
    app = create_app(ApiSettings(), [generating_model(tiny_model, Scripted())], FixedOperations())
    with bind("127.0.0.1", 0) as free:
        port = free.getsockname()[1]
    own = {"ssl_certfile": files["RAY_TLS_SERVER_CERT"], "ssl_keyfile": files["RAY_TLS_SERVER_KEY"]}
    listener = Listener(app, HTTPOptions(host="127.0.0.1", port=port, **own), grace_s=1)
    await listener.start(shared=False)
    trusting = ssl.create_default_context(cafile=files["RAY_TLS_CA_CERT"])
    async with httpx.AsyncClient(verify=trusting, trust_env=False, timeout=60) as client:
        url, body = f"https://127.0.0.1:{port}/v1/completions", {"prompt": "Hi", "stream": True}
        text = (await client.post(url, json=body)).text
    await listener.stop()
    assert '"text":" there"' in text
    assert text.endswith("data: [DONE]\n\n")
