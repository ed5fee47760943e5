"""Find a model's chat template, and give it messages in the form that it can show."""

import json
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from whimbrel.checkpoints.checkpoint import read_json
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.request import Modality
from whimbrel.prompts.allowance import Allowance, OverAllowanceError
from whimbrel.prompts.guard import unguarded
from whimbrel.prompts.sandbox import SandboxedTemplate

_PROBE = "52081 79346"  # digits, which a template that changes the case leaves as they are
_PROBE_LIMITS = 2**24, 5.0  # characters and seconds; verdicts are kept, so no request's own allowance may sway them
_END = f"{secrets.randbelow(10**24):024} "  # marks where the final message ends; its space shows if it was trimmed
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")


def read_text_file(path: Path) -> str:
    return read_text(path.read_bytes, str(path))


def read_text(read: Callable[[], bytes], name: str) -> str:
    """The same text whichever editor saved it: with a BOM, with CRLF, or as UTF-16."""
    try:
        data = read()
        text = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise StartupError(f"{name} cannot be read as text ({error}); save it as UTF-8.") from None
    if "\0" in text:
        raise StartupError(f"{name} holds a NUL character, so it is not text; save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def find_templates(folder: Path, override: str | None) -> dict[str, str]:
    """Templates by name, in transformers' order of preference: "default", and for a few models "tool_use"."""
    if override or (folder / "chat_template.jinja").exists():
        return {"default": read_text_file(Path(override or folder / "chat_template.jinja"))}
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        if (folder / name).exists() and (found := read_json(folder / name).get("chat_template")):
            return _by_name(found, folder / name)
    return {}


def _by_name(found: Any, path: Path) -> dict[str, str]:
    templates = {}
    for entry in found if isinstance(found, list) else [{"name": "default", "template": found}]:
        match entry:
            case {"name": str(name), "template": str(source)}:
                templates[name] = source
            case _:
                raise StartupError(f"chat_template in {path} is not a template; give one with --chat-template.")
    return templates


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any], placeholders: Mapping[Modality, str]) -> None:
        if not source.strip():
            raise StartupError("The chat template is empty; give another with --chat-template.")
        try:
            self._template = SandboxedTemplate(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template has an error in line {error.lineno} ({error}); give another with --chat-template."
            ) from None
        self.source = source
        self.literals = self._template.literals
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
        allowance: Allowance,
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
            add_prompt = add_generation_prompt and not continue_final_message
            text = self._render(fitted, tools, variables, add_prompt, allowance)
        except OverAllowanceError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(
                f"The model's chat template refused these messages: {unguarded(str(error)):.300}", "messages"
            ) from None
        if not continue_final_message:
            return text
        if (end := text.rfind(_END.strip())) < 0:
            raise RequestError("The chat template leaves out the final message, so it cannot go on.", "messages")
        return text[:end] if text.startswith(_END, end) else text[:end].rstrip()

    def sample(self) -> str:
        """A plain conversation, in which it shows how it marks turns; empty if it refuses that."""
        for roles in (("system", "user", "assistant", "user"), ("user", "assistant", "user")):
            with suppress(RequestError):
                messages = [{"role": role, "content": [_text(_PROBE)]} for role in roles]
                return self.render(messages, None, {}, False, False, Allowance(*_PROBE_LIMITS))
        return ""

    def _render(
        self, messages: list[Any], tools: Any, variables: Mapping[str, Any], add_prompt: bool, allowance: Allowance
    ) -> str:
        own = {"messages": messages, "tools": tools, "add_generation_prompt": add_prompt}
        return self._template.render({"documents": None, **self._variables, **variables, **own}, allowance)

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
                text = self._render(
                    conversations.get(role, [message, user]), None, {}, False, Allowance(*_PROBE_LIMITS)
                )
            except Exception:  # failing is one of the answers that are sought
                continue
            is_dumped = any(dump(content) in text for dump in (str, json.dumps)) and form != "string"
            if self._placeholders.get(form, _PROBE) in text and not is_dumped:
                return True
            verdict = False
        return verdict


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
