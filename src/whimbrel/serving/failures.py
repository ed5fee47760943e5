"""What a client is told of a failure, in any protocol."""

from whimbrel.core.errors import RequestError, WorkerError


def as_request_error(error: Exception) -> RequestError:
    """With an HTTP status. The text of an unforeseen error is for the log alone."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, WorkerError):
        return RequestError(str(error), status=503)
    return RequestError(f"The server failed with {type(error).__name__}; its log has the cause.", status=500)
