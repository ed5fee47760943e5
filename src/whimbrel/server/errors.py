"""Errors as replies, in OpenAI's shape."""

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response

from whimbrel.core.errors import RequestError
from whimbrel.server.encoding import JsonResponse
from whimbrel.serving.failures import as_request_error

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: int  # the HTTP status


class Error(Struct):
    error: ErrorDetail


def describe_error(error: Exception) -> ErrorDetail:
    if isinstance(error, HTTPException):
        error = RequestError(error.detail, status=error.status_code)
    told = as_request_error(error)
    return ErrorDetail(str(told), _TYPES.get(told.status, "invalid_request_error"), told.param, told.status)


def error_headers(error: Exception) -> dict[str, str]:
    if isinstance(error, HTTPException):
        return dict(error.headers or {})
    status = as_request_error(error).status
    if status == 401:
        return {"www-authenticate": "Bearer"}
    return {"retry-after": "1"} if status in (429, 503) else {}


def error_response(error: Exception) -> Response:
    detail = describe_error(error)
    return JsonResponse(Error(detail), detail.code, error_headers(error))
