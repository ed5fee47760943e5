"""The chat page: files that ship with the package, served as they are, and the route that renders its answers."""

from functools import cache
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from whimbrel.core.errors import RequestError
from whimbrel.server.disconnect import while_connected
from whimbrel.server.endpoint import Endpoint
from whimbrel.server.rendering import Renderer
from whimbrel.server.request_body import read_bytes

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
_MAX_MARKDOWN_BYTES = 2**20
_RENDERER = Renderer()


async def page(request: Request) -> Response:
    return _file_response("index.html")


async def static_file(request: Request) -> Response:
    return _file_response(request.path_params["name"])


async def markdown(request: Request) -> Response:
    """The body is the text. The route is the page's own, and its reply may change with any version."""
    try:
        text = (await read_bytes(request, _MAX_MARKDOWN_BYTES)).decode(errors="replace")
    except RequestError as error:
        if error.status != 413:
            raise
        raise RequestError(f"A text of more than {_MAX_MARKDOWN_BYTES} bytes is not rendered.", status=413) from None
    tree = await while_connected(request.receive, _RENDERER.render(text))
    return Response(tree, media_type="application/json")


def _file_response(name: str) -> Response:
    if name not in _files():
        raise RequestError(f"The page has no file {name!r:.100}.", status=404)
    return Response(_files()[name], headers=_HEADERS, media_type=_MEDIA_TYPES[Path(name).suffix])


@cache
def _files() -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in _FOLDER.iterdir() if file.suffix in _MEDIA_TYPES}


ENDPOINTS = [
    Endpoint("GET", "/", page),
    Endpoint("GET", "/static/{name}", static_file),
    Endpoint("POST", "/page/markdown", markdown),
]
