"""An error as OpenAI's API reports it."""

from starlette.exceptions import HTTPException

from twinserve_gateway.errors import (
    ForbiddenError,
    InvalidRequestError,
    OverloadedError,
    UnauthenticatedError,
    UnavailableError,
    UnknownModelError,
)
from twinserve_gateway.rest.replies import Json


def error_reply(error: Exception) -> tuple[int, Json]:
    """The status and the body."""
    message, field, code = str(error), None, None
    match error:
        case UnknownModelError():
            status, field, code = 404, error.field, "model_not_found"
        case InvalidRequestError():
            status, field = 400, error.field
        case HTTPException():
            status, message = error.status_code, error.detail
        case UnauthenticatedError():
            status, code = 401, "invalid_api_key"
        case ForbiddenError():
            status = 403
        case OverloadedError():
            status, code = 429, "overloaded"
        case UnavailableError():
            status = 503
        case _:
            status, message = 500, "internal error; see the server's log"
    kind = "invalid_request_error" if status < 429 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}
