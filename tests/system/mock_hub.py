"""As much of the Hugging Face hub as its client needs to download, on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (repository, branch or commit): (commit, files)
        self.refused = {}  # a file's path: the error code that it is refused with
        self.sizes = {}  # a file's path: the size that the hub gives for it, in place of the true one
        self.requests = []
        self.downloads = []

    def publish(self, repository, files, branch="main"):
        """`files` maps paths to text, or is a list of paths. Returns the commit."""
        files = files if isinstance(files, dict) else {path: f"content of {path}" for path in files}
        commit = hashlib.sha1(json.dumps(files).encode()).hexdigest()
        self.commits[repository, branch] = self.commits[repository, commit] = commit, files
        return commit


def _blob_id(text):
    return hashlib.sha1(text.encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if not route or (route[1], "main") not in hub.commits:
            return self._send(404, "", {"X-Error-Code": "RepoNotFound"})
        repository, action, revision, path = route.groups()
        if (repository, revision or "main") not in hub.commits:
            return self._send(404, "", {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.commits[repository, revision or "main"]
        if action == "tree":
            tree = [
                dict(type="file", path=path, size=hub.sizes.get(path, len(text)), oid=_blob_id(text))
                for path, text in files.items()
            ]
            return self._send(200, json.dumps(tree))
        if action != "resolve":
            siblings = [{"rfilename": path} for path in files]
            return self._send(200, json.dumps({"id": repository, "sha": commit, "siblings": siblings}))
        if path in hub.refused:
            return self._send(403, "", {"X-Error-Code": hub.refused[path]})
        if self.command == "GET":
            hub.downloads.append(path)
        return self._send(200, files[path], {"X-Repo-Commit": commit, "ETag": f'"{_blob_id(files[path])}"'})

    do_HEAD = do_GET

    def _send(self, status, text, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(text)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
