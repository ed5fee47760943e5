"""The system prompt that a server puts before every conversation."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whimbrel.core.errors import RequestError, StartupError
from whimbrel.prompts.placed_part import has_part_at

_SEPARATOR = "\n\n---\n\n"


@dataclass(frozen=True)
class SystemPrompt:
    text: str
    file_name: str
    sha256: str  # of the file's bytes, in upper case
    num_bytes: int

    @classmethod
    def read(cls, path: str) -> "SystemPrompt":
        from whimbrel.prompts.template import read_text_file

        file = Path(path)
        if not file.is_file():
            raise StartupError(f"The system prompt file {file} does not exist; write it, or name another.")
        if not (text := read_text_file(file).strip()):
            raise StartupError(f"The system prompt file {file} is empty; write the prompt in it, or name another.")
        content = file.read_bytes()
        return cls(text, file.name, hashlib.sha256(content).hexdigest().upper(), len(content))

    @contextmanager
    def put_before(self, messages: Any) -> Iterator[Any]:
        """Give the messages with this prompt. An error that is raised meanwhile still counts as the client does."""
        if not isinstance(messages, list) or not messages:
            yield messages  # for the reader of messages to refuse
            return
        first = messages[0]
        is_system = isinstance(first, Mapping) and str(first.get("role")).lower() in ("system", "developer")
        if is_system:
            content = first.get("content")
            merged = [{**first, "role": "system", "content": self._merged(content)}, *messages[1:]]
            shifted = r"(?<=messages\[0\]\.content\[)\d+"
        else:
            merged = [{"role": "system", "content": self.text}, *messages]
            shifted = r"(?<=messages\[)\d+"
        try:
            yield merged
        except RequestError as error:
            if not error.param or has_part_at(messages, error.param):
                raise
            param = re.sub(shifted, lambda place: str(max(int(place[0]) - 1, 0)), error.param)
            raise type(error)(str(error).replace(error.param, param), param, error.status) from None

    def _merged(self, content: Any) -> Any:
        if content is None or isinstance(content, str):
            return self.text + _SEPARATOR + content if content else self.text
        return [{"type": "text", "text": self.text}, *(content if isinstance(content, list) else [content])]
