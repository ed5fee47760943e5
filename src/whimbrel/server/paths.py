"""The paths that clients make of a base URL which is not quite right."""

from collections.abc import Collection

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


def known_path(path: str, known: Collection[str]) -> str:
    """The one of `known` that differs only in slashes, or in a /v1 too few or too many. If none does, `path`."""
    if path in known:
        return path
    parts = [part for part in path.split("/") if part]
    while len(parts) > 1 and parts[0] == "v1":
        del parts[0]
    bare = "/" + "/".join(parts)
    return next((each for each in (bare, f"/v1{bare}") if each in known), path)


class PathMender:
    """Also takes off `root_path`, for a proxy that leaves it on."""

    def __init__(self, app: ASGIApp, known: Collection[str], root_path: str) -> None:
        self._app = app
        self._known = known
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = "/" + scope["path"].lstrip("/")  # nginx doubles it where `location` lacks a last slash
        if path == self._root_path and path not in self._known:  # the page's links are relative to a folder
            return await RedirectResponse(f"{path}/")(scope, receive, send)
        scope["path"] = known_path(path[len(self._root_path) :] if self._is_under_root(path) else path, self._known)
        return await self._app(scope, receive, send)

    def _is_under_root(self, path: str) -> bool:
        return path.startswith(f"{self._root_path}/") and path not in self._known
