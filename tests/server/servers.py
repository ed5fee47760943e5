"""Run `whimbrel serve` as a user would, and talk to it."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai

from whimbrel.checkpoints.checkpoint import open_checkpoint

WHIMBREL = [sys.executable, "-m", "whimbrel.cli"]
PATIENCE_SECONDS = 300


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def user(content):
    return [{"role": "user", "content": content}]


def warmed(folder):
    """Convert the folder's tokenizer here, if it is an old one, so that its server need not import transformers."""
    open_checkpoint(str(folder), with_weights=False)
    return folder


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    port: int = 0

    def connect(self, port):
        self.port = port
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE_SECONDS, trust_env=False)
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, http_client=direct
        )

    @property
    def log(self):
        return self.log_path.read_text()

    def wait_until_ready(self):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"Ready +\w+://127.0.0.1:(\d+)", self.log)

        self.connect(int(wait_for(announced)[1]))

    def post(self, **body):
        return self.http.post(_route(body), content=json.dumps(body))

    def ask(self, **body):
        response = self.post(**{"stream": False} | body)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def choice(self, **body):
        return self.ask(**body)["choices"][0]

    def stream(self, **body):
        response = self.post(**body, stream=True)
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *events, done = [line.removeprefix("data: ") for line in response.text.splitlines() if line[:1] not in ":"]
        assert done == "[DONE]"
        return [strict_json(event) for event in events]

    def send_only(self, **body):
        """A connection that has sent its request and has read nothing."""
        content = json.dumps(body).encode()
        head = f"POST {_route(body)} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(content)}\r\n\r\n"
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE_SECONDS)
        connection.sendall(head.encode() + content)
        return connection

    def load(self):
        return self.http.get("/health").json()["workers"][0]["load"]

    def wait_for_load(self, **wanted):
        return wait_for(lambda: (load := self.load()) and load.items() >= wanted.items() and load)


@contextmanager
def launched(*arguments, command="serve", program=WHIMBREL, **process_options):
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        process = subprocess.Popen([*program, command, *map(str, arguments)], stdout=log, stderr=log, **process_options)
        server = Server(process, Path(log.name))
        try:
            yield server
        finally:
            process.terminate()
            process.wait(PATIENCE_SECONDS)
        assert "Traceback" not in server.log, server.log


@contextmanager
def serving(*arguments, **options):
    with launched(*arguments, "--port", 0, "--shutdown-timeout", 0, **options) as server:
        server.wait_until_ready()
        yield server


def _route(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"
