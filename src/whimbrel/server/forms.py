"""A multipart body with one file, which goes to the disk as it arrives."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from whimbrel.core.errors import RequestError

_MAX_FIELDS = 64


@asynccontextmanager
async def read_form(request: Request, max_bytes: int) -> AsyncIterator[FormData]:
    """Its file is deleted at the end. Raises RequestError."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RequestError("The body must be multipart/form-data, as `curl -F file=@talk.mp3` sends it.", "file")
    if request.headers.get("content-encoding", "").strip().lower() in ("gzip", "x-gzip", "deflate", "br", "zstd"):
        raise RequestError("A form may not have a Content-Encoding; send it as it is.", status=415)
    _check_size(int(request.headers.get("content-length", 0)), max_bytes)
    parser = _WholeFormParser(request.headers, _limited(request, max_bytes), max_files=1, max_fields=_MAX_FIELDS)
    try:
        form = await parser.parse()
    except RequestError:
        raise
    except (MultiPartException, ValueError) as error:
        raise RequestError(f"The form cannot be read: {str(error).rstrip('.'):.200}.") from None
    except OSError as error:
        raise RequestError(f"The upload cannot be stored ({error.strerror}).", status=503) from None
    try:
        if not parser.has_ended:
            raise RequestError("The form is cut short: it lacks its closing boundary.")
        yield form
    finally:
        await form.close()


class _WholeFormParser(MultiPartParser):
    has_ended = False

    def on_end(self) -> None:
        self.has_ended = True


async def _limited(request: Request, max_bytes: int) -> AsyncGenerator[bytes, None]:
    num_bytes = 0
    async for chunk in request.stream():
        num_bytes += len(chunk)
        _check_size(num_bytes, max_bytes)
        yield chunk


def _check_size(num_bytes: int, max_bytes: int) -> None:
    if num_bytes > max_bytes:
        raise RequestError(f"The upload is larger than {max_bytes} bytes (--max-upload-size).", "file", 413)
