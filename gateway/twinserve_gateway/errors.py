"""Why a request was not served. Each front has its own spelling of the status."""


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


class UnauthenticatedError(GatewayError):
    pass


class ForbiddenError(GatewayError):
    pass
