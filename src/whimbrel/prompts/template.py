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
        elif b"\0" in data:  # UTF-16 without a BOM: the zeros are the high bytes of ASCII characters
            encoding = "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
        else:
            encoding = "utf-8-sig"
        return data.decode(encoding).replace("\r\n", "\n")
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
        if not self._shows_text(role) and role != "tool":  # a tool's answer may need its call to be shown
            raise RequestError(f"The model's chat template has no place for a {role} message.", "messages")
        parts = [
            part
            if part["type"] == "text" or self._shows(role, part["type"])
            else _text(self._placeholders[part["type"]])
            for part in message["content"]
        ]
        is_one_text = len(parts) == 1 and parts[0]["type"] == "text"
        if self._shows(role, "text") and not (is_one_text and self._shows(role, "string")):
            return message | {"role": role, "content": parts}
        texts = [part["text"] if part["type"] == "text" else self._placeholders[part["type"]] for part in parts]
        return message | {"role": role, "content": "\n".join(texts)}

    def _shows_text(self, role: str) -> bool:
        # A template that fails even for the user's probe wants something we cannot guess, so it is left to judge.
        return any(self._shows(role, form) for form in ("string", "text")) or not (
            self._shows("user", "string") or self._shows("user", "text")
        )

    def _probe(self, role: str, form: str) -> bool:
        """Whether the template shows content that is a "string", a "text" part, or a part of some modality."""
        content = _PROBE if form == "string" else [_text(_PROBE) if form == "text" else {"type": form}]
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
        return False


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
