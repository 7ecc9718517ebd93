"""The router's own port: who may share it, and which connections it closes."""

import asyncio
import socket
import ssl
from contextlib import asynccontextmanager, suppress
from itertools import count

import pytest
from ray.serve.config import HTTPOptions
from starlette.responses import PlainTextResponse, StreamingResponse

from prefixserve.router.api.server import http1, listener
from prefixserve.router.api.server.listener import Listener
from support.certificates import issue
from support.cluster import free_port

pytestmark = pytest.mark.anyio

HELLO = PlainTextResponse("Hello")
GET = b"GET / HTTP/1.1\r\nHost: localhost\r\n"


@asynccontextmanager
async def listening(app=HELLO, **options):
    port = free_port()
    router = Listener(app, HTTPOptions(host="127.0.0.1", port=port, **options), grace_s=0)
    await router.start(shared=False)
    try:
        yield port
    finally:
        await router.stop()


async def wait_for_close(port, opening=b"", drip=b"", **options):
    """Send `opening`, then `drip` again and again, until the server closes the connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, **options)
    writer.write(opening)
    closed = asyncio.create_task(reader.read())
    try:
        async with asyncio.timeout(20):
            while not (await asyncio.wait([closed], timeout=0.01))[0]:
                writer.write(drip)
        with suppress(ConnectionError):
            await closed
    finally:
        writer.close()


@pytest.mark.parametrize(
    ("opening", "drip"),
    [
        (b"", b""),
        (b"", b"\r\n"),
        (GET, b"a: b\r\n"),
        (GET + b"\r\n", b"\r\n"),
        (GET + b"Content-Length: 1000000\r\n\r\n", b"a"),
    ],
    ids=["silent", "blank lines", "headers", "blank lines after a request", "unread body"],
)
async def test_a_connection_that_asks_for_nothing_is_closed(monkeypatch, opening, drip):
    monkeypatch.setattr(http1, "HEAD_TIMEOUT_S", 0.05)
    async with listening() as port:
        await wait_for_close(port, opening, drip)


async def test_a_tls_connection_is_closed_if_it_stalls_in_or_after_its_handshake(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(http1, "HEAD_TIMEOUT_S", 0.05)
    files = issue(tmp_path)
    own = {"ssl_certfile": files["RAY_TLS_SERVER_CERT"], "ssl_keyfile": files["RAY_TLS_SERVER_KEY"]}
    async with listening(**own) as port:
        await wait_for_close(port, ssl=ssl.create_default_context(cafile=files["RAY_TLS_CA_CERT"]))
        monkeypatch.setattr(asyncio.constants, "SSL_HANDSHAKE_TIMEOUT", 0.05)
        await wait_for_close(port, b"\x16\x03\x01\x20\x00", b"\x01")


async def test_a_slow_answer_is_not_taken_for_silence(monkeypatch):
    async def slow(scope, receive, send):
        await asyncio.sleep(0.2)
        await HELLO(scope, receive, send)

    monkeypatch.setattr(http1, "HEAD_TIMEOUT_S", 0.1)
    async with listening(slow) as port:
        client = socket.create_connection(("127.0.0.1", port))
        client.sendall(GET + b"\r\n")  # before the server's loop can accept the connection
        reader, writer = await asyncio.open_connection(sock=client)
        assert await reader.readuntil(b"Hello")
        writer.close()


async def test_a_client_that_stops_reading_is_dropped(monkeypatch):
    ended = asyncio.Event()

    async def chunks():
        for _ in count():
            yield bytes(2**16)
            await asyncio.sleep(0)

    async def endless(scope, receive, send):
        await StreamingResponse(chunks())(scope, receive, send)
        ended.set()

    monkeypatch.setattr(listener, "UNREAD_TIMEOUT_S", 0.1)
    async with listening(endless) as port:
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(GET + b"\r\n")
            await asyncio.wait_for(ended.wait(), 20)


async def test_routers_share_a_port_only_with_those_of_their_own_server(monkeypatch):
    monkeypatch.setattr(listener, "PORT_WAIT_S", 0.05)
    port = free_port()

    async def start(server_id, host="127.0.0.1", shared=True):
        router = Listener(HELLO, HTTPOptions(host=host, port=port), grace_s=0)
        await router.start(shared=shared, server_id=server_id)
        return router

    routers = await asyncio.gather(*map(start, "abab"), return_exceptions=True)
    assert [type(each) for each in routers] == [Listener, OSError] * 2
    assert f"127.0.0.1:{port}: another prefixserve server" in str(routers[1])
    with pytest.raises(OSError, match="already in use"):
        await start("b", shared=False)
    elsewhere = await start("b", "127.0.0.2")
    await routers[0].stop()
    with pytest.raises(OSError, match="another prefixserve server"):
        await start("b")
    await asyncio.gather(routers[2].stop(), elsewhere.stop())
    await (await start("b")).stop()
