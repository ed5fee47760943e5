"""Find a model's chat template, and give it messages in the form that it can show."""

import json
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2

from whimbrel.checkpoints.checkpoint import read_json
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.request import Modality
from whimbrel.prompts.allowance import Allowance, OverAllowanceError
from whimbrel.prompts.effort import fit_effort
from whimbrel.prompts.guard import unguarded
from whimbrel.prompts.history import fit_answer, fit_history
from whimbrel.prompts.messages import read_messages
from whimbrel.prompts.probes import PROBE, Probes, text_part
from whimbrel.prompts.sandbox import SandboxedTemplate
from whimbrel.prompts.tool_schemas import fit_tools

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
        self._probes = Probes(self._probe, placeholders)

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
            messages = [*messages[:-1], messages[-1] | {"content": [*earlier, text_part(last["text"] + _END)]}]
        history = fit_history([self._fit_role(message) for message in messages], self._probes)
        fitted = self._fit_contents(history, bool(tools))
        tools = tools and fit_tools(tools, self._probes, allowance)
        variables = fit_effort(variables, self._probes, self._template.names, self.literals)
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

    def try_render(
        self, messages: list[Any], tools: list[Any] | None, add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str | None:
        """For a few short messages of our own, as a client would send them. None if the template refuses them."""
        read = read_messages(messages, Allowance(*_PROBE_LIMITS)).messages
        try:
            fitted = self._fit_contents([fit_answer(message, self._probes) for message in read], bool(tools))
        except RequestError:
            return None
        return self._try(fitted, tools, variables, add_generation_prompt)

    def sample(self) -> str:
        """A plain conversation, in which it shows how it marks turns; empty if it refuses that."""
        for roles in (("system", "user", "assistant", "user"), ("user", "assistant", "user")):
            messages = [{"role": role, "content": PROBE} for role in roles]
            if text := self.try_render(messages, None, False, {}):
                return text
        return ""

    def _try(self, messages: list[Any], tools: Any, variables: Mapping[str, Any], add_prompt: bool) -> str | None:
        try:
            return self._render(messages, tools, variables, add_prompt, Allowance(*_PROBE_LIMITS))
        except MemoryError:
            raise  # it says nothing of the template, and must not be kept as a verdict
        except Exception:  # failing is one of the answers that are sought
            return None

    def _probe(self, messages: list[Any], tools: Any, variables: Mapping[str, Any]) -> str | None:
        """Variables may show only in the generation prompt."""
        return self._try(messages, tools, variables, add_prompt=bool(variables))

    def _render(
        self, messages: list[Any], tools: Any, variables: Mapping[str, Any], add_prompt: bool, allowance: Allowance
    ) -> str:
        own = {"messages": messages, "tools": tools, "add_generation_prompt": add_prompt}
        return self._template.render({"documents": None, **self._variables, **variables, **own}, allowance)

    def _fit_role(self, message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] == "developer" and not ("developer" in self.source and self._probes.shows_text("developer")):
            return message | {"role": "system"}
        return message

    def _fit_contents(self, messages: list[dict[str, Any]], has_tools: bool) -> list[dict[str, Any]]:
        """Some templates write the tools into the first message of a role, and treat that one differently."""
        fitted, roles = [], set()
        for message in messages:
            content = self._content(message, beside_tools=has_tools and message["role"] not in roles)
            fitted.append(message | {"content": content})
            roles.add(message["role"])
        return fitted

    def _content(self, message: dict[str, Any], beside_tools: bool) -> Any:
        """In the form that this template can show for this role: a string, or a list of parts."""
        role, parts, probes = message["role"], message["content"], self._probes

        def shows(form: str) -> bool:
            return bool(probes.shows(role, form)) and not (beside_tools and loses_beside_tools(form))

        def loses_beside_tools(form: str) -> bool:
            return not probes.shows(role, form, True) and bool(probes.shows(role, "string", True))

        # A tool's answer may be shown only beside its own call, which no probe can know.
        if probes.shows_text(role) is False and role != "tool":
            raise RequestError(f"The model's chat template has no place for a {role} message.", "messages")
        texts = [part["text"] if part["type"] == "text" else self._placeholders[part["type"]] for part in parts]
        gap = "\n"
        if len(parts) > 1 or parts[0]["type"] != "text":
            if shows("parts"):
                pairs = zip(parts, texts, strict=True)
                return [part if shows(part["type"]) else text_part(text) for part, text in pairs]
            if probes.shows(role, "parts"):  # as it would be without tools
                gap = probes.between_parts
        text = gap.join(texts)
        return [text_part(text)] if not probes.shows(role, "string") and shows("text") else text
