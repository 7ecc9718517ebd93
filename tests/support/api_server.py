"""The HTTP application on a loopback port, without Ray."""

import socket
import threading
import time

import httpx
import openai
import uvicorn

from prefixserve.configs.api import ApiSettings
from prefixserve.configs.settings import ModelSettings
from prefixserve.router.api.app import create_app
from prefixserve.router.api.server.http1 import Http1
from prefixserve.router.api.tenants.registry import Tenants
from prefixserve.router.frontend.model import GeneratingModel


def generating_model(folder, generator, name="tiny", images=None, speculation=None, **requests):
    sections = {"images": images or {}, "speculation": speculation or {}, "requests": requests}
    return GeneratingModel(
        ModelSettings(model=folder, served_model_name=name, **sections), generator
    )


def wait_until(condition, patience_s=60):
    deadline = time.monotonic() + patience_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


class FixedOperations:
    def __init__(self):
        self.is_ready = True
        self.refusals, self.resets = [], []

    async def ready(self):
        return self.is_ready

    async def workers(self):
        return [{"id": "local", "state": "ready"}]

    async def encoders(self):
        return []

    async def reset_cache(self, model, tenant):
        self.resets.append((model, tenant))
        return ["local"]

    async def metrics(self, with_tenants, models):
        return b"prefixserve_requests_running 0\n"

    async def is_model_name(self, name):
        return False

    def refused(self, status):
        self.refusals.append(status)


class ApiServer:
    """A context manager. `client` is the official one; `http` sends anything."""

    def __init__(self, *models, registry=None, tracer=None, ingress=None, **settings):
        self.operations = FixedOperations()
        settings = ApiSettings(**settings)
        self.tenants = Tenants(settings.access)
        app = create_app(settings, models, self.operations, registry, self.tenants, tracer, ingress)
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._server = uvicorn.Server(
            uvicorn.Config(app, http=Http1, ws="none", log_level="warning", lifespan="off")
        )
        self._thread = threading.Thread(target=self._server.run, args=([self._socket],))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, verify=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),
        )

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.http.close()
        self.client.close()
        self._server.should_exit = self._server.force_exit = True
        self._thread.join()
