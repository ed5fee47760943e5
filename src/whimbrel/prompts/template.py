"""Find a model's chat template, and render it in a sandbox."""

import codecs
import json
import secrets
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from whimbrel.core.checkpoint import read_json
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.request import Modality
from whimbrel.prompts.tokens import unguarded

_PROBE = "Probe text"
_END = f"{secrets.randbelow(10**24):024} "  # marks where the final message ends; its space shows if it was trimmed
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")


def read_text_file(path: Path) -> str:
    """The same text whichever editor saved it: with a BOM, with CRLF, or as UTF-16."""
    try:
        data = path.read_bytes()
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16"
        elif data.count(0) > len(data) / 8:  # UTF-16 without a BOM: the zeros are the high bytes of ASCII characters
            encoding = "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
        else:
            encoding = "utf-8-sig"
        if "\0" in (text := data.decode(encoding)):
            raise UnicodeError("it holds a NUL character")
        return text.replace("\r\n", "\n").replace("\r", "\n")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"{path} cannot be read as text ({error}); save it as UTF-8.") from None


def find_templates(folder: Path, override: str | None) -> dict[str, str]:
    """Templates by name, in transformers' order of preference: "default", and for a few models "tool_use"."""
    if override or (folder / "chat_template.jinja").exists():
        return {"default": read_text_file(Path(override or folder / "chat_template.jinja"))}
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        if (folder / name).exists() and (found := read_json(folder / name).get("chat_template")):
            return {"default": found} if isinstance(found, str) else {t["name"]: t["template"] for t in found}
    return {}


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any], placeholders: Mapping[Modality, str]) -> None:
        if not source.strip():
            raise StartupError("The chat template is empty; give another with --chat-template.")
        try:
            self._template = _environment().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template has an error in line {error.lineno} ({error}); give another with --chat-template."
            ) from None
        self.source = source
        self._variables = variables
        self._placeholders: dict[Any, str] = dict(placeholders)
        self._shows = cache(self._probe)

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[Any] | None,
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> str:
        """`messages` are those of a `Conversation`."""
        if taken := [name for name in _OWN_VARIABLES if name in variables]:
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}.", "chat_template_kwargs")
        if continue_final_message:
            *earlier, last = messages[-1]["content"]
            if last["type"] != "text":
                raise RequestError("continue_final_message needs a final message that ends in text.", "messages")
            messages = [*messages[:-1], messages[-1] | {"content": [*earlier, _text(last["text"] + _END)]}]
        fitted = [self._fit(message) for message in messages]
        try:
            text = self._render(fitted, tools, variables, add_generation_prompt and not continue_final_message)
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(
                f"The model's chat template refused these messages: {unguarded(str(error)):.300}", "messages"
            ) from None
        if not continue_final_message:
            return text
        if (end := text.rfind(_END.strip())) < 0:
            raise RequestError("The chat template leaves out the final message, so it cannot go on.", "messages")
        return text[:end] if text.startswith(_END, end) else text[:end].rstrip()

    def _render(self, messages: list[Any], tools: Any, variables: Mapping[str, Any], add_prompt: bool) -> str:
        own = {"messages": messages, "tools": tools, "add_generation_prompt": add_prompt}
        return self._template.render({"documents": None, **self._variables, **variables, **own})

    def _fit(self, message: dict[str, Any]) -> dict[str, Any]:
        """Give content the form that this template can show for this role: a string, or a list of parts."""
        role = message["role"]
        if role == "developer" and not ("developer" in self.source and self._shows_text(role)):
            role = "system"
        # A tool's answer may be shown only beside its own call, which no probe can know.
        if self._shows_text(role) is False and role != "tool":
            raise RequestError(f"The model's chat template has no place for a {role} message.", "messages")
        parts = message["content"]
        texts = [part["text"] if part["type"] == "text" else self._placeholders[part["type"]] for part in parts]
        content: Any = "\n".join(texts)
        if (len(parts) > 1 or parts[0]["type"] != "text") and self._shows(role, "parts"):
            pairs = zip(parts, texts, strict=True)
            content = [part if self._shows(role, part["type"]) else _text(text) for part, text in pairs]
        elif self._shows(role, "text") and not self._shows(role, "string"):
            content = [_text(content)]
        return message | {"role": role, "content": content}

    def _shows_text(self, role: str) -> bool | None:
        verdicts = {self._shows(role, "string"), self._shows(role, "text")} - {None}
        return any(verdicts) if verdicts else None

    def _probe(self, role: str, form: str) -> bool | None:
        """Whether the template shows a "string", one "text" part, the last of several "parts", or a modality's part.

        None if it fails on the probe, which may lack something that real messages have.
        """
        forms = {"string": _PROBE, "text": [_text(_PROBE)], "parts": [_text("Hello"), _text(_PROBE)]}
        content = forms.get(form, [{"type": form}])
        verdict = None
        for other in ("Hello", [_text("Hello")]):
            user, message = {"role": "user", "content": other}, {"role": role, "content": content}
            call = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {}}}
            conversations: dict[str, list[Any]] = {
                "user": [message],
                "assistant": [user, message, user],
                "tool": [
                    user,
                    {"role": "assistant", "content": other, "tool_calls": [call]},
                    message | {"tool_call_id": call["id"], "name": "look"},
                ],
            }
            try:
                text = self._render(conversations.get(role, [message, user]), None, {}, False)
            except Exception:  # failing is one of the answers that are sought
                continue
            is_dumped = any(dump(content) in text for dump in (str, json.dumps)) and form != "string"
            if self._placeholders.get(form, _PROBE) in text and not is_dumped:
                return True
            verdict = False
        return verdict


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


class _GenerationTag(Extension):
    """Templates mark the assistant's words with {% generation %} for training; here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _environment() -> ImmutableSandboxedEnvironment:
    """The dialect of Jinja that chat templates are written in."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(
        value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals |= {
        "raise_exception": raise_exception,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    return environment
