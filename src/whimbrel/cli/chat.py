"""`whimbrel chat`: a conversation in the terminal, or one answer."""

import argparse
import base64
import os
import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from whimbrel.cli.chat_models import SAMPLING_FLAGS, Ask, Json, from_local_model, from_server
from whimbrel.cli.local import add_local_flags
from whimbrel.cli.model import add_model_argument
from whimbrel.core.errors import RequestError, StartupError, WhimbrelError
from whimbrel.serving.events import BlockDelta, Event, Finish

_MODALITIES = ("image", "audio", "video")
_HELP = "/image FILE, /audio FILE and /video FILE attach to the next message. /clear starts anew, /exit leaves."
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's words must not drive the terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags], or %(prog)s --url URL [flags]"
    add_model_argument(parser, "model")
    parser.add_argument("-p", "--prompt", help="answer this and exit; - reads it from standard input")
    for modality in _MODALITIES:
        parser.add_argument(
            f"--{modality}",
            dest="files",
            action="append",
            default=[],
            type=lambda name, modality=modality: (modality, name),  # type: ignore[misc]
            metavar="FILE",
            help="attach to the first message; may be repeated",
        )
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    for name, kind in SAMPLING_FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="NUMBER", help="as in a request")
    parser.add_argument("--thinking", action=argparse.BooleanOptionalAction, help="for a model that can think")
    parser.add_argument("--url", help="talk to the server at this address, and load no model")
    parser.add_argument("--api-key", metavar="KEY", help="that server's key (default: WHIMBREL_API_KEY)")
    add_local_flags(parser)


def run(args: argparse.Namespace) -> int:
    if not (args.model or args.url):
        raise StartupError("Name a model, as in `whimbrel chat HuggingFaceTB/SmolVLM-256M-Instruct`, or give --url.")
    parts = [_media_part(*file) for file in args.files]  # before the model loads, so that a wrong name costs no wait
    prompt = _read_standard_input() if args.prompt == "-" else args.prompt
    with from_server(args) if args.url else from_local_model(args) as ask, suppress(EOFError):
        conversation = Conversation(ask, args, parts)
        if prompt is None:
            conversation.hold()
        else:
            conversation.say(prompt)
    return 0


class Conversation:
    def __init__(self, ask: Ask, args: argparse.Namespace, parts: list[Json]) -> None:
        self._ask = ask
        self._system = [{"role": "system", "content": args.system}] if args.system else []
        self._messages: list[Json] = []
        self._parts = parts  # for the next message

    def hold(self) -> None:
        """Raises EOFError when the input ends, or nobody reads the output any more."""
        if is_terminal := sys.stdin.isatty():
            _write(sys.stderr, f"{_HELP}\n", is_aside=True)
        sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
        while True:
            line = (_ask_for_line() if is_terminal else input()).removeprefix("\ufeff").strip()
            if line in ("/exit", "/quit"):
                return
            try:
                self._obey(line)
            except WhimbrelError as error:
                _write(sys.stderr, f"{error}\n")
            except KeyboardInterrupt:
                _write(sys.stderr, "(stopped)\n", is_aside=True)

    def say(self, text: str) -> None:
        """A message that gets no answer is forgotten with its files, or it would spoil every later one."""
        parts, self._parts = self._parts, []
        message = {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}
        answer = _Answer()
        try:
            self._ask([*self._system, *self._messages, message], answer.show)
        finally:
            answer.end()
            if answer.content:
                self._messages += [message, {"role": "assistant", "content": answer.content}]
            elif parts:
                _write(sys.stderr, "(that message and its files are not in the conversation)\n", is_aside=True)

    def _obey(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        if command.startswith("/") and command[1:] in _MODALITIES and rest:
            self._parts.append(_media_part(command[1:], _unquoted(rest.strip())))
            _write(sys.stderr, f"(the {command[1:]} goes with the next message)\n", is_aside=True)
        elif command == "/clear":
            self._messages, self._parts = [], []
        elif re.fullmatch("/[a-z?]*", command):
            _write(sys.stderr, f"{_HELP}\n")
        elif re.search("[\udc80-\udcff]", line):
            raise RequestError(f"That line is not {sys.stdin.encoding.upper()}; check the encoding of its source.")
        elif line:
            self.say(line)


class _Answer:
    """Standard output gets the answer alone. Thinking and remarks go to standard error."""

    def __init__(self) -> None:
        self.content = ""
        self._is_thinking = self._is_cut_off = False

    def show(self, event: Event) -> None:
        match event:
            case BlockDelta(kind="reasoning", text=thought):
                self._is_thinking = True
                _write(sys.stderr, thought, is_aside=True)
            case BlockDelta(kind="text", text=text):
                self._end_thinking()
                text = text if self.content else text.lstrip(" ")  # some templates leave the first space to the model
                self.content += text
                _write(sys.stdout, text)
            case Finish(reason="length"):
                self._is_cut_off = True

    def end(self) -> None:
        self._end_thinking()
        if self.content:
            _write(sys.stdout, "\n")
        if self._is_cut_off:
            _write(sys.stderr, "(cut off at the token limit)\n", is_aside=True)

    def _end_thinking(self) -> None:
        if self._is_thinking:
            self._is_thinking = False
            _write(sys.stderr, "\n\n")


def _read_standard_input() -> str:
    from whimbrel.prompts.template import read_text

    return read_text(sys.stdin.buffer.read, "Standard input")


def _ask_for_line() -> str:
    _write(sys.stderr, "\n")
    try:
        if sys.stdout.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401 (importing it gives `input` editing and a history)
            return input("> ")
        _write(sys.stderr, "> ")  # `input` would put it among the answers
        return input()
    except (EOFError, KeyboardInterrupt):
        _write(sys.stderr, "\n")  # so that the shell's prompt starts a line
        raise


def _write(stream: TextIO, text: str, is_aside: bool = False) -> None:
    if stream.isatty():
        text = _CONTROLS.sub("", text)
        text = f"\x1b[2m{text}\x1b[0m" if is_aside and not os.environ.get("NO_COLOR") else text
    try:
        print(text.encode(stream.encoding, "replace").decode(stream.encoding), end="", file=stream, flush=True)
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise EOFError from None


def _unquoted(name: str) -> str:
    """A terminal quotes the name of a file that is dropped on it."""
    with suppress(ValueError):
        if not os.path.exists(name) and len(words := shlex.split(name)) == 1:
            return words[0]
    return name


def _media_part(modality: str, name: str) -> Json:
    url = name
    if not re.match("https?://", name):
        try:
            url = "data:;base64," + base64.b64encode(Path(os.path.expanduser(name)).read_bytes()).decode()
        except OSError as error:
            raise RequestError(f"The {modality} {name!r} cannot be read ({error.strerror}); check its name.") from None
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}
