"""The router's own HTTP server. It saves each token a trip through Serve's proxy."""

import asyncio
import socket

import uvicorn
from ray.serve.config import HTTPOptions
from starlette.types import ASGIApp

from .http1 import Http1

BACKLOG = 4096
PORT_WAIT_S = 5  # for a router that this one replaces


def bind(host: str, port: int, *, shared: bool = False) -> socket.socket:
    """The kernel deals the connections to a `shared` port among its listeners."""
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
    try:
        sock.bind((host, port))
    except (OSError, OverflowError) as error:
        sock.close()
        cause = getattr(error, "strerror", None) or error
        raise OSError(f"cannot listen on {host}:{port}: {cause}") from None
    return sock


class Listener:
    def __init__(self, app: ASGIApp, options: HTTPOptions, grace_s: float) -> None:
        config = uvicorn.Config(
            app,
            host=options.host or "",
            port=options.port,
            root_path=options.root_path,
            timeout_keep_alive=options.keep_alive_timeout_s,
            timeout_graceful_shutdown=round(grace_s),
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

    async def start(self, *, shared: bool) -> None:
        config = self._server.config
        try:
            sock = bind(config.host, config.port, shared=shared)
        except OSError:
            await asyncio.sleep(PORT_WAIT_S)
            sock = bind(config.host, config.port, shared=shared)
        sock.listen(BACKLOG)
        self._serving = asyncio.create_task(self._server.serve([sock]))

    async def stop(self) -> None:
        """Close the port, and wait out the grace period for the responses under way."""
        self._server.should_exit = True
        await self._serving
