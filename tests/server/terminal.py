"""Run `whimbrel chat` in a pseudo-terminal, and type at its prompt."""

import os
import pty
import select
import subprocess
from contextlib import suppress

from tests.server.servers import PATIENCE_SECONDS, WHIMBREL


def chat_in_a_terminal(arguments, lines, is_piped=False):
    """Ends with Ctrl-D. Gives what the terminal showed, and standard output if that is piped elsewhere."""
    keyboard, terminal = pty.openpty()
    streams = dict(stdin=terminal, stderr=terminal, stdout=subprocess.PIPE if is_piped else terminal)
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1"}
    process = subprocess.Popen([*WHIMBREL, "chat", *map(str, arguments)], env=environment, **streams)
    os.close(terminal)
    shown = b""
    try:
        for num_prompts, keys in enumerate([*(f"{line}\r" for line in lines), "\x04"], 1):
            while shown.count(b"\n> ") < num_prompts:
                assert select.select([keyboard], [], [], PATIENCE_SECONDS)[0], shown
                shown += os.read(keyboard, 4096)
            os.write(keyboard, keys.encode())
        output, _ = process.communicate(timeout=PATIENCE_SECONDS)
        with suppress(OSError):  # which is how Linux says that a terminal has no more
            while data := os.read(keyboard, 4096):
                shown += data
    finally:
        process.kill()
        os.close(keyboard)
    assert process.returncode == 0, shown
    return shown.decode(errors="replace").replace("\r\n", "\n"), (output or b"").decode()
