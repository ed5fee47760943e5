"""The chat page: files that ship with the package, served as they are."""

from functools import cache
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from whimbrel.core.errors import RequestError
from whimbrel.server.endpoint import Endpoint

_FOLDER = Path(__file__).with_name("static")
# Not the system's table of types, which on Windows can call a script plain text.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # The page never makes HTML of text. Should it ever, the browser still runs and loads nothing from elsewhere.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' blob:; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def page(request: Request) -> Response:
    return _file_response("index.html")


async def static_file(request: Request) -> Response:
    return _file_response(request.path_params["name"])


def _file_response(name: str) -> Response:
    if name not in _files():
        raise RequestError(f"The page has no file {name!r:.100}.", status=404)
    return Response(_files()[name], headers=_HEADERS, media_type=_MEDIA_TYPES[Path(name).suffix])


@cache
def _files() -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in _FOLDER.iterdir() if file.suffix in _MEDIA_TYPES}


ENDPOINTS = [Endpoint("GET", "/", page), Endpoint("GET", "/static/{name}", static_file)]
