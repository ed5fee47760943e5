"""`whimbrel chat`, which is tested here to share these servers."""

import signal
import socket
import subprocess

from tests.api.servers import PATIENCE_SECONDS, WHIMBREL, user

CAPITAL = "What is the capital of France?"


def command(*arguments):
    return [*WHIMBREL, "chat", "--temperature", "0", *map(str, arguments)]


def chat(*arguments, typed=""):
    done = subprocess.run(command(*arguments), input=typed, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert "Traceback" not in done.stderr
    return done


def said(server, messages, **more):
    return server.choice(messages=messages, temperature=0, **more)["message"]["content"]


def test_a_local_model_answers_once_as_a_server_does(server, smollm2):
    done = chat(smollm2, "-p", "-", typed=CAPITAL)
    assert (done.returncode, done.stdout) == (0, said(server, user(CAPITAL)) + "\n")


def test_a_conversation_remembers_until_it_is_cleared_and_outlives_a_refusal(server, cat_photo):
    typed = f"{CAPITAL}\n/image {cat_photo}\nWhat is this?\n/image nowhere.png\n/oops\n"
    typed += "And of Italy?\n/clear\nHi\n/exit\nHi\n"
    done = chat("--url", server.client.base_url, "--max-tokens", 12, typed=typed)
    first = said(server, user(CAPITAL), max_tokens=12)
    history = [*user(CAPITAL), {"role": "assistant", "content": first}, *user("And of Italy?")]
    assert (
        done.stdout == f"{first}\n{said(server, history, max_tokens=12)}\n{said(server, user('Hi'), max_tokens=12)}\n"
    )
    assert all(words in done.stderr for words in ("takes no image", "'nowhere.png' cannot be read", "/clear"))


def test_a_picture_is_sent_to_a_server(vision, cat_photo):
    done = chat("--url", f"127.0.0.1:{vision.port}", "--image", cat_photo, "-p", "What animal is this?")
    assert "cat" in done.stdout.lower()


def test_thinking_stays_out_of_standard_output_and_a_key_is_sent(thinker):
    arguments = ["--url", thinker.client.base_url, "-p", CAPITAL, "--max-tokens", 7]
    refused, done = chat(*arguments), chat(*arguments, "--api-key", thinker.client.api_key)
    assert (refused.returncode, "--api-key" in refused.stderr) == (1, True)
    assert (done.returncode, done.stdout, "France" in done.stderr) == (0, "", True)


def test_ctrl_c_stops_an_answer_and_the_conversation_goes_on(smollm2):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command(smollm2), **pipes) as process:
        process.stdin.write(b"Write a very long story about a bird.\n")
        process.stdin.flush()
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        output, remarks = process.communicate(f"/clear\n{CAPITAL}\n".encode(), PATIENCE_SECONDS)
    assert (process.returncode, remarks, b"Paris" in output) == (0, b"(stopped)\n", True)


def test_a_server_that_does_not_answer_gets_one_sentence():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        done = chat("--url", f"127.0.0.1:{unheard.getsockname()[1]}", "-p", "Hi")
    assert (done.returncode, done.stderr.count("\n"), "--url" in done.stderr) == (1, 1, True)
