"""Who may call what, and whose cache they see."""

from fastapi.security import HTTPBearer
from starlette.requests import HTTPConnection

from ....configs.access import ADMIN_KEY_VARIABLE
from ....workers.common.protocol.requests import Tenant
from ..errors import Forbidden, Unauthenticated
from ..server.origins import Ingress
from .keyring import Keys, digest
from .registry import Tenants


class _Guard(HTTPBearer):
    """A FastAPI dependency."""

    def __init__(self, tenants: Tenants) -> None:
        super().__init__(scheme_name=type(self).__name__)
        self._tenants = tenants


class ApiKey(_Guard):
    """Also holds a POST to its tenant's limits, before the body is read."""

    async def __call__(self, request: HTTPConnection) -> None:
        keys, state = self._tenants.keyring.keys, request.state
        if not keys.required:
            await as_anyone(request)
            return
        member = keys.members[_known(request, keys)[0]]
        state.tenant, state.salt = member.tenant, member.salt
        if request.scope["method"] == "POST":
            state.ticket = self._tenants.ticket(member)
            state.ticket.admit()


class AdminKey(_Guard):
    """On a server that has no keys at all, admits the clients of its own machine instead."""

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
        elif keys.admins.isdisjoint(_known(request, keys)):
            raise Forbidden(
                f"This route needs the admin key, which the operator sets in ${ADMIN_KEY_VARIABLE}."
            )


def has_admin_key(http: HTTPConnection) -> bool:
    return not http.app.state.keyring.keys.admins.isdisjoint(_given(http))


async def as_anyone(request: HTTPConnection) -> None:
    request.state.tenant, request.state.salt = Tenant(), b""


def _given(http: HTTPConnection) -> list[bytes]:
    """The keys sent, as digests. Claude Code may send both headers, with a placeholder in one."""
    scheme, _, bearer = http.headers.get("authorization", "").partition(" ")
    keys = [bearer] if scheme.lower() == "bearer" else []
    keys += http.headers.getlist("x-api-key")[:1]
    return [digest(key.strip().encode("latin-1")) for key in keys]


def _known(http: HTTPConnection, keys: Keys) -> list[bytes]:
    if not (given := _given(http)):
        raise Unauthenticated(
            "Send an API key in the header `Authorization: Bearer KEY` or `x-api-key: KEY`."
        )
    if not (known := [each for each in given if each in keys.members]):
        raise Unauthenticated("The API key is not one of this server's.")
    return known
