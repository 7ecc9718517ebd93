"""Every URL here is on a loopback server that the test starts."""

import asyncio
import gzip
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import ValidationError

from prefixserve.configs.images import ImageSettings
from prefixserve.router.frontend.images.fetch import Fetcher
from prefixserve.workers.common.protocol.errors import InvalidRequest
from support.images import encoded, image_part, noise, turn
from support.local import local_server

PICTURE = encoded(noise())
ZIPPED = gzip.compress(bytes(2**22))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        route, _, target = self.path[1:].partition("?")
        status = {"to": 302, "circle": 307, "absent": 404}.get(route, 200)
        self.send_response(status)
        self.send_header("location", target or self.path)
        if route == "zipped":
            self.send_header("content-encoding", "gzip")
        self.end_headers()
        with suppress(ConnectionError):
            while route in ("endless", "dripping") and not self.server.closing.wait(0.001):
                self.wfile.write(bytes(4096 if route == "endless" else 1))
            self.wfile.write(ZIPPED if route == "zipped" else PICTURE)

    def log_message(self, *_):
        pass


@contextmanager
def web_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.closing = [], threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture
def allowed():
    with web_server() as server:
        yield server


@pytest.fixture
def other():
    with web_server() as server:
        yield server
    assert server.paths == []


def fetch(hosts, *urls, total_bytes=2**20, **settings):
    fetcher = Fetcher(ImageSettings(allowed_hosts=hosts, **settings))
    files = asyncio.run(
        fetcher.fetch({f"url{at}": url for at, url in enumerate(urls)}, total_bytes)
    )
    return list(files.values())


def test_fetching_is_off_by_default(other):
    with pytest.raises(InvalidRequest, match="only data URLs"):
        fetch(ImageSettings().allowed_hosts, f"http://{other.host}/cat")


def test_a_fetched_image_is_the_same_as_one_sent(tiny_vision_model, allowed):
    with local_server(tiny_vision_model, images={"allowed_hosts": [allowed.host]}) as server:
        sent, fetched = (
            server.client.chat.completions.create(
                model="tiny",
                messages=[turn() | {"content": [image_part(source)]}],
                max_tokens=4,
                seed=0,
            )
            for source in (PICTURE, f"http://{allowed.host}/to?/cat")
        )
    assert fetched.choices == sent.choices and allowed.paths == ["/to?/cat", "/cat"]
    assert fetched.usage.prompt_tokens_details.cached_tokens > 80


@pytest.mark.parametrize(
    "url",
    [
        "http://{other}/cat",
        "http://{allowed}@{other}/cat",
        "http://{other}#@{allowed}/cat",
        "http://{allowed}/to?http://{other}/cat",
        "http://{allowed}/to?//{other}/cat",
        "http://{allowed}/to?/to?http://{other}/cat",
    ],
)
def test_no_url_or_redirect_leads_to_another_host(allowed, other, url):
    with pytest.raises(InvalidRequest, match=f"{other.host} is not among images.allowed_hosts"):
        fetch([allowed.host], url.format(allowed=allowed.host, other=other.host))


def test_a_host_without_a_port_allows_only_the_usual_ones(other):
    with pytest.raises(InvalidRequest, match="is not among"):
        fetch(["127.0.0.1"], f"http://{other.host}/cat")


def test_the_environment_s_proxy_is_not_used(allowed, other, monkeypatch):
    for name, value in {"http_proxy": f"http://{other.host}", "no_proxy": ""}.items():
        monkeypatch.setenv(name, value)
    assert fetch([allowed.host], f"http://{allowed.host}/cat") == [PICTURE]


def test_files_and_malformed_urls_are_refused(allowed, tmp_path):
    (file := tmp_path / "cat.png").write_bytes(PICTURE)
    redirected = f"http://{allowed.host}/to?{file.as_uri()}"
    for url in (file.as_uri(), str(file), redirected, "", "http://[", "http://\0"):
        with pytest.raises(InvalidRequest, match="was not fetched"):
            fetch([allowed.host], url)


@pytest.mark.parametrize(
    ("path", "settings", "message"),
    [
        ("absent", {}, "answered 404"),
        ("circle", {}, "redirects more than 3 times"),
        ("endless", {"max_bytes": 10_000}, "larger than the 10000 bytes"),
        ("dripping", {"fetch_timeout_s": 0.2}, "within 0.2 seconds"),
    ],
)
def test_a_bad_answer_is_cut_short(allowed, path, settings, message):
    with pytest.raises(InvalidRequest, match=message):
        fetch([allowed.host], f"http://{allowed.host}/{path}", **settings)


def test_one_request_s_images_share_a_budget_and_none_is_inflated(allowed):
    with pytest.raises(InvalidRequest, match=r"url1 .* larger than"):
        fetch([allowed.host], *[f"http://{allowed.host}/cat"] * 2, total_bytes=len(PICTURE) + 9)
    assert fetch([allowed.host], f"http://{allowed.host}/zipped") == [ZIPPED]


@pytest.mark.parametrize("host", ["https://example.com", "*.example.com", "example.com/cats", ""])
def test_an_allowed_host_is_a_bare_name(host):
    with pytest.raises(ValidationError, match="allowed_hosts"):
        ImageSettings(allowed_hosts=[host])
