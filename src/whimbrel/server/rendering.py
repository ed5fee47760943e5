"""Render Markdown in a process of its own.

Parsing is slow Python, a lexer's pattern can run away, and the maths is native code. None of that may pause or end the
front end. The process starts with the first text, and ends when it has been idle or the front end has gone.
"""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from whimbrel.core.errors import RequestError
from whimbrel.system.processes import child_environment

_COMMAND = [sys.executable, "-P", "-m", "whimbrel.server.markdown"]
_MAX_WAITING_TEXTS = 256


class Renderer:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "whimbrel-markdown")
        self._process: subprocess.Popen[bytes] | None = None
        self._num_waiting = 0

    async def render(self, text: str) -> bytes:
        """The JSON of `markdown.render`. Raises RequestError."""
        if self._num_waiting >= _MAX_WAITING_TEXTS:
            raise RequestError(f"{_MAX_WAITING_TEXTS} texts wait to be rendered already. Try again soon.", status=429)
        self._num_waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._exchange, text)
        finally:
            self._num_waiting -= 1

    def _exchange(self, text: str) -> bytes:
        if self._process and self._process.poll() is not None:
            self._forget_process()
        if self._process is None:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                _COMMAND, stdin=pipe, stdout=pipe, env=child_environment(), process_group=0
            )
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(text).encode() + b"\n")
            self._process.stdin.flush()
        reply = self._process.stdout.readline()
        if not reply.endswith(b"\n"):
            self._forget_process()
            raise RequestError("The text is too intricate to be rendered.", status=422)
        return reply

    def _forget_process(self) -> None:
        process, self._process = self._process, None
        assert process
        with suppress(BrokenPipeError), process:  # which closes the pipes, and waits
            process.kill()
