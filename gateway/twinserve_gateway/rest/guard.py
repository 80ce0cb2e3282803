"""Checks the key before routing, so that no route can be left uncovered."""

from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from twinserve_gateway.access import Access
from twinserve_gateway.errors import GatewayError
from twinserve_gateway.rest.responses import error_response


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
        try:
            if scope["path"] in self._admin_paths:
                self._access.require_admin(authorization)
            elif scope["path"] not in self._open_paths:
                scope["tenant"] = self._access.tenant(authorization)
        except GatewayError as error:
            app = error_response(error)
        await app(scope, receive, send)
