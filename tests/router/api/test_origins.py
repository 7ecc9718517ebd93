"""Which pages, host names and machines a server answers. Addresses here are only ASGI data."""

import httpx
import pytest

from prefixserve.configs.access import ADMIN_KEY_VARIABLE, API_KEYS_VARIABLE
from prefixserve.configs.api import ApiSettings
from prefixserve.router.api.app import create_app
from prefixserve.router.api.server.origins import Ingress
from support.api_server import FixedOperations
from support.replies import COMPLETIONS, refusal

pytestmark = pytest.mark.anyio

LOOPBACK, EVERYWHERE = Ingress("127.0.0.1"), Ingress("0.0.0.0")
ADMIN_ROUTES = ("/reset_prefix_cache", "/v1/load_lora_adapter", "/v1/unload_lora_adapter")


def client_of(ingress, address="127.0.0.1", **settings):
    app = create_app(ApiSettings(**settings), [], FixedOperations(), ingress=ingress)
    transport = httpx.ASGITransport(app, client=(address, 1234))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost:8000")


async def status(http, path="/v1/models", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return (await http.get(path, headers=headers)).status_code


@pytest.mark.parametrize("kind", ["text/plain", "application/x-www-form-urlencoded", ""])
def test_a_foreign_page_gets_a_403_and_nothing_runs(api, script, kind):
    for origin in ("https://a.test", "null", "http://localhost.a.test"):
        headers = {"origin": origin, "content-type": kind}
        for route, body in (COMPLETIONS, '{"prompt": "a"}'), ("/reset_prefix_cache", ""):
            response = api.http.post(route, content=body, headers=headers)
            assert "api.cors_origins" in refusal(response, 403).message
    assert not script.requests and api.operations.refusals == [403] * 6
    assert api.http.post("/v1/messages", headers=headers).json()["type"] == "error"


async def test_the_servers_own_pages_and_the_listed_ones_are_answered():
    async with client_of(EVERYWHERE, cors_origins=["https://b.test"]) as http:
        for origin in ("http://gpu.test:8000", "https://b.test", "http://localhost:5173"):
            assert await status(http, host="gpu.test:8000", origin=origin) == 200
        assert await status(http, host="gpu.test:8000", origin="http://gpu.test:9000") == 403
        assert await status(http, origin="https://front.test", sec_fetch_site="same-origin") == 200
        assert await status(http, origin="https://front.test", sec_fetch_site="same-site") == 403


async def test_a_loopback_server_without_keys_answers_only_to_local_and_listed_names(monkeypatch):
    async with client_of(LOOPBACK, access={"allowed_hosts": ["Mine.test"]}) as http:
        for host in (
            "LOCALHOST",
            "a.localhost:1",
            "127.0.0.1:80",
            "[::1]:8",
            "0.0.0.0",
            "mine.test",
        ):
            assert await status(http, host=host) == 200, host
        for host in ("a.test", "localhost.a.test", "127.0.0.1.a.test", "a.test/.localhost", ""):
            for path in ("/v1/models", "/metrics", "/"):
                assert await status(http, path, host=host) == 403, host
        assert await status(http, host="a.test", origin="http://a.test") == 403
    async with client_of(LOOPBACK, access={"allowed_hosts": ["*"]}) as http:
        assert await status(http, host="a.test") == 200
    monkeypatch.setenv(API_KEYS_VARIABLE, "key")
    async with client_of(LOOPBACK) as http:
        assert await status(http, host="a.test", x_api_key="key") == 200


@pytest.mark.parametrize(
    ("ingress", "address", "headers"),
    [
        (EVERYWHERE, "192.0.2.1", {}),
        (EVERYWHERE, "192.0.2.1", {"x-forwarded-for": "127.0.0.1"}),
        (EVERYWHERE, "127.0.0.1", {"host": "rebound.test"}),
        (LOOPBACK, "127.0.0.1", {"x-forwarded-for": "127.0.0.1"}),
        (LOOPBACK, "127.0.0.1", {"forwarded": "for=192.0.2.1"}),
        (LOOPBACK, "127.0.0.1", {"x-real-ip": "192.0.2.1"}),
        (Ingress("0.0.0.0", hides_clients=True), "127.0.0.1", {}),
    ],
)
async def test_without_keys_the_admin_routes_refuse_other_machines(ingress, address, headers):
    async with client_of(ingress, address) as http:
        assert await status(http, **headers) == 200
        assert await status(http, "/workers", **headers) == 403
        for route in ADMIN_ROUTES:
            response = await http.post(route, headers=headers)
            assert "open_admin_routes" in refusal(response, 403).message
    async with client_of(ingress, address, access={"open_admin_routes": True}) as http:
        assert await status(http, "/workers", **headers) == 200


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
async def test_without_keys_the_admin_routes_answer_this_machine(address):
    async with client_of(EVERYWHERE, address) as http:
        assert await status(http, "/workers") == 200


async def test_the_admin_key_works_from_anywhere_and_no_setting_waives_it(monkeypatch):
    monkeypatch.setenv(ADMIN_KEY_VARIABLE, "boss")
    async with client_of(EVERYWHERE, "192.0.2.1", access={"open_admin_routes": True}) as http:
        assert await status(http, "/workers", x_api_key="boss") == 200
        assert await status(http, "/workers") == 401
