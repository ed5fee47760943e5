"""Errors as replies, in the shape of the protocol that their path belongs to."""

from typing import TypeAlias

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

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
_ANTHROPIC_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}  # where they differ


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: int  # the HTTP status


class Error(Struct):
    """OpenAI's, and that of the routes that belong to no protocol."""

    error: ErrorDetail

    @classmethod
    def of(cls, error: Exception) -> "Error":
        return cls(describe_error(error))


class AnthropicErrorDetail(Struct):
    type: str
    message: str


class AnthropicError(Struct, tag="error"):
    error: AnthropicErrorDetail

    @classmethod
    def of(cls, error: Exception) -> "AnthropicError":
        detail = describe_error(error)
        return cls(AnthropicErrorDetail(_ANTHROPIC_TYPES.get(detail.code, detail.type), detail.message))


class OllamaError(Struct):
    error: str

    @classmethod
    def of(cls, error: Exception) -> "OllamaError":
        return cls(describe_error(error).message)


ErrorShape: TypeAlias = type[Error] | type[AnthropicError] | type[OllamaError]


def error_shape(path: str) -> ErrorShape:
    if path.startswith("/api/"):
        return OllamaError
    return AnthropicError if path.startswith("/v1/messages") else Error


def describe_error(error: Exception) -> ErrorDetail:
    told = _as_told(error)
    return ErrorDetail(str(told), _TYPES.get(told.status, "invalid_request_error"), told.param, told.status)


def error_headers(error: Exception) -> dict[str, str]:
    if isinstance(error, HTTPException):
        return dict(error.headers or {})
    status = as_request_error(error).status
    if status == 401:
        return {"www-authenticate": "Bearer"}
    return {"retry-after": "1"} if status in (429, 503) else {}


def error_response(scope: Scope, error: Exception) -> Response:
    note_refusal(scope, error)
    return JsonResponse(error_shape(scope["path"]).of(error), _as_told(error).status, error_headers(error))


def note_refusal(scope: Scope, error: Exception) -> None:
    """For the request's line in the log."""
    scope.setdefault("state", {})["cause"] = str(_as_told(error))


def _as_told(error: Exception) -> RequestError:
    if isinstance(error, HTTPException):
        return RequestError(error.detail, status=error.status_code)
    return as_request_error(error)
