"""Checks the key before routing, so that no route can be left uncovered."""

import base64
from collections.abc import Collection
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from twinserve_gateway.access import Access
from twinserve_gateway.errors import GatewayError
from twinserve_gateway.rest.responses import error_response

# A browser cannot be told to send a bearer token, but it will ask for a password. It then sends
# that with any site's requests, so no other route may take it.
_BROWSER_PATHS = frozenset({"/docs", "/openapi.json"})
_ASK_FOR_PASSWORD = 'Basic realm="Any user name, and the API key as the password"'


class Guard:
    """Leaves the caller's tenant in the scope, for routes that need an API key."""

    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        open_paths: Collection[str],
        admin_paths: Collection[str],
    ) -> None:
        self._app = app
        self._access = access
        self._open_paths = open_paths
        self._admin_paths = admin_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, authorization = self._app, Headers(scope=scope).get("authorization")
        if is_for_browsers := scope["path"] in _BROWSER_PATHS:
            authorization = _password_as_bearer(authorization or "")
        try:
            if scope["path"] in self._admin_paths:
                self._access.require_admin(authorization)
            elif scope["path"] not in self._open_paths:
                scope["tenant"] = self._access.tenant(authorization)
        except GatewayError as error:
            app = refusal = error_response(error)
            if is_for_browsers:
                refusal.headers["www-authenticate"] = _ASK_FOR_PASSWORD
        await app(scope, receive, send)


def _password_as_bearer(authorization: str) -> str:
    scheme, _, encoded = authorization.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return "Bearer " + base64.b64decode(encoded).decode().partition(":")[2]
    return authorization
