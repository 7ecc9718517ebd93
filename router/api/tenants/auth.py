"""Checks a request's key, and sets the tenant and cache salt that the request runs under."""

from fastapi.security import HTTPBearer
from starlette.requests import HTTPConnection

from ....configs.access import ADMIN_KEY_VARIABLE
from ....workers.common.protocol.requests import Tenant
from ..errors import Forbidden, Unauthenticated
from ..server.origins import Ingress
from .keyring import ValidKeys, digest
from .registry import Tenants


class _Guard(HTTPBearer):
    """A FastAPI dependency that appears in the OpenAPI document as a bearer scheme."""

    def __init__(self, tenants: Tenants) -> None:
        super().__init__(scheme_name=type(self).__name__)
        self._tenants = tenants


class ApiKey(_Guard):
    """Requires an API key, and applies its tenant's limits to a POST before the body is read."""

    async def __call__(self, request: HTTPConnection) -> None:
        keys = self._tenants.keyring.keys
        if not keys.required:
            await as_anyone(request)
            return
        owner = keys.owners[_known_digests(request, keys)[0]]
        request.state.tenant = owner.tenant
        request.state.salt = owner.salt
        request.state.models = owner.limits.models
        if request.scope["method"] == "POST":
            request.state.usage = self._tenants.new_request_usage(owner)
            request.state.usage.admit()


class AdminKey(_Guard):
    """Requires the admin key. A server without any keys admits local clients instead."""

    def __init__(self, tenants: Tenants, ingress: Ingress, open_to_all: bool) -> None:
        super().__init__(tenants)
        self._ingress = ingress
        self._open_to_all = open_to_all

    async def __call__(self, request: HTTPConnection) -> None:
        keys = self._tenants.keyring.keys
        if not keys.admin_required:
            if not (self._open_to_all or self._ingress.is_from_this_machine(request)):
                raise Forbidden(
                    "On a server without keys, this route answers only direct requests to "
                    f"localhost. The operator can set ${ADMIN_KEY_VARIABLE}, or open it to all "
                    "with api.access.open_admin_routes."
                )
        elif keys.admins.isdisjoint(_known_digests(request, keys)):
            raise Forbidden(
                f"This route needs the admin key, which the operator sets in ${ADMIN_KEY_VARIABLE}."
            )


def has_admin_key(http: HTTPConnection) -> bool:
    return not http.app.state.keyring.keys.admins.isdisjoint(_sent_digests(http))


def visible_models(http: HTTPConnection) -> frozenset[str] | None:
    """Return the models that a route without a guard may name to this caller, or None for all."""
    keys: ValidKeys = http.app.state.keyring.keys
    known = [keys.owners[each] for each in _sent_digests(http) if each in keys.owners]
    if has_admin_key(http):
        return None
    return known[0].limits.models if known else keys.public_models


async def as_anyone(request: HTTPConnection) -> None:
    """Run the request as the anonymous tenant, with no cache salt."""
    request.state.tenant = Tenant()
    request.state.salt = b""


def _sent_digests(http: HTTPConnection) -> list[bytes]:
    """Return the digests of the keys that the request carries.

    Claude Code may send both headers, with a placeholder in one.
    """
    scheme, _, bearer = http.headers.get("authorization", "").partition(" ")
    keys = [bearer] if scheme.lower() == "bearer" else []
    keys += http.headers.getlist("x-api-key")[:1]
    return [digest(key.strip().encode("latin-1")) for key in keys]


def _known_digests(http: HTTPConnection, keys: ValidKeys) -> list[bytes]:
    """Return the digests of the request's valid keys, or raise a 401 if it has none."""
    sent = _sent_digests(http)
    if not sent:
        raise Unauthenticated(
            "Send an API key in the header `Authorization: Bearer KEY` or `x-api-key: KEY`."
        )
    known = [key_digest for key_digest in sent if key_digest in keys.owners]
    if not known:
        raise Unauthenticated("The API key is not one of this server's.")
    return known
