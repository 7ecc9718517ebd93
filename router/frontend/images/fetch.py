"""Fetches images over HTTP, only from the hosts that the operator allows."""

import asyncio
from collections.abc import Mapping

import httpx

from ....configs.images import ImageSettings
from ....workers.common.protocol.errors import InvalidRequest
from ..options.validation import shown

_MAX_REDIRECTS = 3
_DEFAULT_PORTS = {"http": 80, "https": 443}
_HEADERS = {
    "accept": "image/png, image/jpeg, image/webp",
    "accept-encoding": "identity",  # nothing is decompressed, so the limit on bytes holds
    "user-agent": "prefixserve",
}


class _Refusal(Exception):
    """An image was not fetched. The message gives the reason, as the end of a sentence."""


class Fetcher:
    """Downloads a request's images within one deadline, checking the host of every redirect."""

    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings
        self._tls = httpx.create_ssl_context() if settings.allowed_hosts else None

    async def fetch(self, urls: Mapping[str, str], total_bytes: int) -> dict[str, bytes]:
        """Returns the file at each field's URL. Together they may have at most `total_bytes`."""
        settings = self._settings
        files = {}
        deadline = asyncio.get_running_loop().time() + settings.fetch_timeout_s
        for field, url in urls.items():
            try:
                async with asyncio.timeout_at(deadline):
                    files[field] = await self._get(url, min(settings.max_bytes, total_bytes))
            except (_Refusal, TimeoutError, httpx.HTTPError, httpx.InvalidURL, UnicodeError) as e:
                if isinstance(e, TimeoutError):
                    cause = f"no whole answer came within {settings.fetch_timeout_s:g} seconds"
                else:
                    cause = str(e)[:300] or type(e).__name__
                raise InvalidRequest(
                    f"{field} is {shown(url)}, which was not fetched: {cause}.", field
                ) from None
            total_bytes -= len(files[field])
        return files

    async def _get(self, address: str, max_bytes: int) -> bytes:
        if self._tls is None:
            raise _Refusal("this server takes only data URLs, as images.allowed_hosts is empty")
        url = httpx.URL(address)
        async with httpx.AsyncClient(verify=self._tls, trust_env=False, timeout=None) as client:
            for _ in range(1 + _MAX_REDIRECTS):
                self._check_allowed(url)
                async with client.stream("GET", url, headers=_HEADERS) as response:
                    if response.next_request is None:
                        return await _read_body(response, max_bytes)
                    url = response.next_request.url
        raise _Refusal(f"it redirects more than {_MAX_REDIRECTS} times")

    def _check_allowed(self, url: httpx.URL) -> None:
        if url.scheme not in _DEFAULT_PORTS:
            raise _Refusal("its scheme should be data, http or https")
        host = url.raw_host.decode()
        if ":" in host:  # an IPv6 address
            host = f"[{host}]"
        default_port = _DEFAULT_PORTS[url.scheme]
        port = default_port if url.port is None else url.port
        names = {f"{host}:{port}"}
        if port == default_port:
            names.add(host)
        if names.isdisjoint(self._settings.allowed_hosts):
            raise _Refusal(f"{host}:{port} is not among images.allowed_hosts")


async def _read_body(response: httpx.Response, max_bytes: int) -> bytes:
    if response.status_code != 200:
        raise _Refusal(f"its server answered {response.status_code}")
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > max_bytes:
            raise _Refusal(f"it is larger than the {max_bytes} bytes that this server allows")
    return bytes(body)
