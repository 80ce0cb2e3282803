"""Who may use which part of the gateway, on either front."""

import hashlib

from twinserve_common.errors import StartupError
from twinserve_common.security import check_secret, is_loopback, matching_key, refuse_exposure
from twinserve_common.settings import GatewaySettings
from twinserve_gateway.errors import ForbiddenError, UnauthenticatedError

NO_API_KEY = "send an API key, as 'Authorization: Bearer KEY'"


class Access:
    def __init__(self, settings: GatewaySettings) -> None:
        self.api_keys = tuple(settings.api_key or ())
        self._admin_key = settings.admin_key
        for key in self.api_keys:
            check_secret("--api-key", key)
        if self._admin_key is not None:
            check_secret("--admin-key", self._admin_key)
            if self._admin_key in self.api_keys:
                raise StartupError("--admin-key must differ from every --api-key")
        if not self.api_keys and not settings.allow_unauthenticated:
            refuse_exposure(settings.host, "--api-key")
        self._is_private = is_loopback(settings.host) and not self.api_keys

    def tenant(self, authorization: str | None) -> bytes:
        """32 bytes that stand for the caller's key without revealing it."""
        key = matching_key(authorization, self.api_keys) if self.api_keys else ""
        if key is None:
            raise UnauthenticatedError(NO_API_KEY)
        return hashlib.sha256(key.encode()).digest()

    def require_admin(self, authorization: str | None) -> None:
        if self._admin_key is None:
            if not self._is_private:
                raise ForbiddenError("admin routes are off, as the server has no --admin-key")
        elif not matching_key(authorization, [self._admin_key]):
            raise UnauthenticatedError("send the admin key, as 'Authorization: Bearer KEY'")
