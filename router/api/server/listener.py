"""The router's own HTTP server. It saves each token a trip through Serve's proxy."""

import asyncio
import math
import random
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import uvicorn
from ray.serve.config import HTTPOptions
from starlette.types import ASGIApp

from .http1 import Http1
from .port_claims import claim_port, new_server_id
from .shutdown import ERROR_DELIVERY_S

BACKLOG = 4096
PORT_WAIT_S = 5  # How long to wait for the router that this one replaces to free the port.
UNREAD_TIMEOUT_S = 300  # A client that reads nothing for this long, or has vanished, is dropped.


def bind(host: str, port: int, *, shared: bool = False) -> socket.socket:
    """Return a bound socket.

    The kernel spreads a `shared` port's connections over its listeners.
    """
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
    with ExitStack() as on_failure, _naming_address(host, port):
        on_failure.callback(sock.close)
        sock.bind((host, port))
        on_failure.pop_all()
    return sock


@contextmanager
def _naming_address(host: str, port: int) -> Iterator[None]:
    """Add the address to the message of any socket error."""
    try:
        yield
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OSError(f"cannot listen on {host}:{port}: {cause}") from None


class Listener:
    """A uvicorn server that runs on the router's event loop, with Serve's HTTP options."""

    def __init__(self, app: ASGIApp, options: HTTPOptions, grace_s: float) -> None:
        config = uvicorn.Config(
            app,
            host=options.host or "",
            port=options.port,
            root_path=options.root_path,
            timeout_keep_alive=options.keep_alive_timeout_s,
            timeout_graceful_shutdown=math.ceil(grace_s + ERROR_DELIVERY_S),
            ssl_keyfile=options.ssl_keyfile,
            ssl_certfile=options.ssl_certfile,
            ssl_keyfile_password=options.ssl_keyfile_password,
            ssl_ca_certs=options.ssl_ca_certs,
            backlog=BACKLOG,
            lifespan="off",
            http=Http1,
            ws="none",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._claim: socket.socket | None = None

    async def start(self, *, shared: bool, server_id: str | None = None) -> None:
        """Open the port and start serving. Only listeners with one `server_id` can share a port."""
        deadline = time.monotonic() + PORT_WAIT_S
        while True:
            try:
                self._socket = self._listen(shared, server_id or new_server_id())
                break
            except OSError:
                if time.monotonic() >= deadline:
                    raise
            # The wait is random so that, of two servers that refused each other, one gets the port.
            await asyncio.sleep(random.uniform(0, PORT_WAIT_S / 10))
        self._serving = asyncio.create_task(self._server.serve([self._socket]))

    async def stop(self) -> None:
        """Close the port, and give the running responses the grace period to finish."""
        self._server.should_exit = True
        while self._socket.fileno() >= 0 and not self._serving.done():
            await asyncio.sleep(0.01)
        if self._claim:  # Releasing the claim earlier would let another server join the open port.
            self._claim.close()
        await self._serving

    def _listen(self, shared: bool, server_id: str) -> socket.socket:
        host, port = self._server.config.host, self._server.config.port
        sock = bind(host, port, shared=shared)
        with ExitStack() as on_failure, _naming_address(host, port):
            on_failure.callback(sock.close)
            if shared:
                address = sock.getsockname()[0]
                self._claim = on_failure.enter_context(claim_port(address, port, server_id))
            timeout_ms = round(UNREAD_TIMEOUT_S * 1000)  # accepted connections inherit it
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
            sock.listen(BACKLOG)
            on_failure.pop_all()
        return sock
