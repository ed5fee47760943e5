"""`whimbrel chat`, which is tested here to share these servers."""

import io
import signal
import socket
import subprocess
import sys

import pytest

from tests.server.servers import PATIENCE_SECONDS, WHIMBREL, user
from tests.server.terminal import chat_in_a_terminal
from whimbrel.cli.main import main

CAPITAL = "What is the capital of France?"


def command(*arguments):
    return [*WHIMBREL, "chat", "--temperature", "0", *map(str, arguments)]


@pytest.fixture
def chat(monkeypatch, capsys):
    """In this process, which a local model would not leave as it was."""

    def run(*arguments, typed=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
        status = main(command(*arguments)[len(WHIMBREL) :])
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return run


def said(server, messages, **more):
    return server.choice(messages=messages, temperature=0, **more)["message"]["content"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_question_from_a_file_is_the_same_whichever_editor_saved_it(chat, server, encoding):
    done = chat("--url", server.client.base_url, "--max-tokens", 6, "-p", "-", typed="Say\r\ncafé.".encode(encoding))
    assert (done.returncode, done.stdout) == (0, said(server, user("Say\ncafé."), max_tokens=6) + "\n")


def test_a_terminal_has_a_prompt_and_a_history(server):
    lines = ["/image", CAPITAL, "/clear", "\x1b[A\x1b[A"]  # the last is the up arrow, twice
    shown, _ = chat_in_a_terminal(["--url", server.client.base_url, "--temperature", 0], lines)
    assert shown.count(f"\n{said(server, user(CAPITAL))}\n") == 2
    assert shown.count("/clear starts anew") == 2
    assert shown.endswith("> \n")


def test_a_conversation_remembers_until_it_is_cleared_and_outlives_a_refusal(chat, server, cat_photo):
    typed = f"{CAPITAL}\n/image {cat_photo}\nWhat is this?\n/image nowhere.png\n/oops\ncaf\udce9\n"
    typed += "And of Italy?\n/clear\nHi\n/exit\nHi\n"
    done = chat("--url", server.client.base_url, "--max-tokens", 12, typed=typed.encode("utf-8-sig", "surrogateescape"))
    first = said(server, user(CAPITAL), max_tokens=12)
    history = [*user(CAPITAL), {"role": "assistant", "content": first}, *user("And of Italy?")]
    assert (
        done.stdout == f"{first}\n{said(server, history, max_tokens=12)}\n{said(server, user('Hi'), max_tokens=12)}\n"
    )
    assert all(
        words in done.stderr for words in ("takes no image", "'nowhere.png' cannot be read", "/clear", "not UTF-8")
    )


def test_a_picture_is_sent_to_a_server(chat, vision, cat_photo):
    done = chat(
        "--url", f"127.0.0.1:{vision.port}", "--image", cat_photo, "-p", "What animal is this?", "--max-tokens", 8
    )
    assert "cat" in done.stdout.lower()


def test_thinking_stays_out_of_standard_output_and_a_key_is_sent(chat, thinker):
    arguments = ["--url", thinker.client.base_url, "-p", CAPITAL, "--max-tokens", 7]
    refused, done = chat(*arguments), chat(*arguments, "--api-key", thinker.client.api_key)
    assert (refused.returncode, "--api-key" in refused.stderr) == (1, True)
    assert (done.returncode, done.stdout, "France" in done.stderr) == (0, "", True)


def test_ctrl_c_stops_a_local_model_s_answer_and_the_next_is_a_server_s(server, smollm2):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command(smollm2), **pipes) as process:
        process.stdin.write(b"Write a very long story about a bird.\n")
        process.stdin.flush()
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        output, remarks = process.communicate(f"/clear\n{CAPITAL}\n".encode(), PATIENCE_SECONDS)
    assert (process.returncode, remarks) == (0, b"(stopped)\n")
    assert output.decode().endswith(f"\n{said(server, user(CAPITAL))}\n")


def test_a_server_that_does_not_answer_gets_one_sentence(chat):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        done = chat("--url", f"127.0.0.1:{unheard.getsockname()[1]}", "-p", "Hi")
    assert (done.returncode, done.stderr.count("\n"), "--url" in done.stderr) == (1, 1, True)
