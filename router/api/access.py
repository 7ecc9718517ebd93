"""Who may call what, and whose cache they see."""

from hashlib import sha256
from hmac import compare_digest

from fastapi.security import HTTPBearer
from starlette.requests import HTTPConnection

from ...configs.api import ADMIN_KEY_VARIABLE, AccessSettings
from ...workers.protocol.requests import Tenant
from .errors import Forbidden, Unauthenticated


class _Guard(HTTPBearer):
    """A FastAPI dependency. Keys are compared as digests, so not even their lengths show."""

    def __init__(self, settings: AccessSettings) -> None:
        super().__init__(scheme_name=type(self).__name__)
        self._api_keys = [sha256(key.encode()).digest() for key in settings.api_keys()]
        self._admin_keys = [sha256(key.encode()).digest() for key in settings.admin_keys()]
        self._share_cache = settings.share_cache

    def _known_keys(self, http: HTTPConnection) -> list[bytes]:
        """Claude Code may send both headers, with a placeholder in one."""
        scheme, _, bearer = http.headers.get("authorization", "").partition(" ")
        keys = [bearer] if scheme.lower() == "bearer" else []
        if not (keys := keys + http.headers.getlist("x-api-key")[:1]):
            raise Unauthenticated(
                "Send an API key in the header `Authorization: Bearer KEY` or `x-api-key: KEY`."
            )
        digests = [sha256(key.strip().encode("latin-1")).digest() for key in keys]
        known = [each for each in digests if _among(each, self._api_keys + self._admin_keys)]
        if not known:
            raise Unauthenticated("The API key is not one of this server's.")
        return known


class ApiKey(_Guard):
    async def __call__(self, request: HTTPConnection) -> None:
        key = self._known_keys(request)[0] if self._api_keys else b""
        request.state.tenant = Tenant(sha256(key).hexdigest()[:12] if key else "")
        request.state.salt = b"" if self._share_cache else key


class AdminKey(_Guard):
    """Open only on a server that has no keys at all."""

    async def __call__(self, request: HTTPConnection) -> None:
        guarded = self._api_keys or self._admin_keys
        if guarded and not any(_among(key, self._admin_keys) for key in self._known_keys(request)):
            raise Forbidden(
                f"This route needs the admin key, which the operator sets in ${ADMIN_KEY_VARIABLE}."
            )


def _among(digest: bytes, digests: list[bytes]) -> bool:
    return sum(compare_digest(digest, known) for known in digests) > 0
