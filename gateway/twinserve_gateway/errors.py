"""Why a request was not served. Each front has its own spelling of the status."""

SHUTTING_DOWN = "the server is shutting down"
# The hint that comes with an UnavailableError, an overload included.
RETRY_AFTER_S = 1


class GatewayError(Exception):
    """Its message is for the client."""


class InvalidRequestError(GatewayError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field


class UnknownModelError(InvalidRequestError):
    pass


class UnavailableError(GatewayError):
    """The request was sound, but the workers could not serve it."""


class OverloadedError(UnavailableError):
    pass


class UnauthenticatedError(GatewayError):
    pass


class ForbiddenError(GatewayError):
    pass
