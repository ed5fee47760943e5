"""Read a content part that holds a file, as OpenAI's and Anthropic's clients write it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from whimbrel.core.errors import RequestError
from whimbrel.prompts.settings import PDF_MODES

_TYPES = ("file", "input_file", "document")
_DATA_KEYS = ("file_data", "data", "base64")
_URL_KEYS = ("file_url", "url", "path")


@dataclass(frozen=True)
class DocumentPart:
    param: str  # where it stands in the request
    source: Any  # a URL or a path, and offline also bytes; or None, and then it has `parts`
    parts: list[Any] | None  # content that the client has read itself
    name: str | None
    context: str | None
    pdf_mode: str | None
    detail: Any  # for its pages, as for an image


def is_document(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TYPES


def read_document(part: Mapping[str, Any], param: str) -> DocumentPart:
    """Its fields stand in the part, or in an object under "file" or "source"."""
    inner = part.get("file") or part.get("source") or {}
    fields = {**part, **(inner if isinstance(inner, Mapping) else {"url": inner})}
    for key in ("filename", "title", "context"):
        if not isinstance(fields.get(key) or "", str):
            raise RequestError(f"{key} in {param} must be a string.", param)
    if fields.get("pdf_mode") not in (None, *PDF_MODES):
        raise RequestError(f"pdf_mode in {param} must be one of {', '.join(PDF_MODES)}.", param)
    parts = _given_parts(fields, param)
    return DocumentPart(
        param,
        source=_source(fields, param) if parts is None else None,
        parts=parts,
        name=fields.get("filename") or fields.get("title"),
        context=fields.get("context"),
        pdf_mode=fields.get("pdf_mode"),
        detail=fields.get("detail"),
    )


def _given_parts(fields: Mapping[str, Any], param: str) -> list[Any] | None:
    if fields["type"] not in ("text", "content"):
        return None
    content = fields.get("data" if fields["type"] == "text" else "content")
    if not isinstance(content, str | list):
        raise RequestError(f"The source of {param} has type {fields['type']}, but holds none.", param)
    return [content] if isinstance(content, str) else content


def _source(fields: Mapping[str, Any], param: str) -> Any:
    for key in (*_DATA_KEYS, *_URL_KEYS):
        if (source := fields.get(key)) is not None:
            is_bare = key in _DATA_KEYS and isinstance(source, str) and ":" not in source[:16]
            return f"data:;base64,{source}" if is_bare else source
    if isinstance(file_id := fields.get("file_id"), str):
        if file_id.startswith(("http://", "https://")):  # as LiteLLM sends a URL
            return file_id
        raise RequestError(f"{param} has a file_id, but this server stores no files; send file_data.", param)
    raise RequestError(
        f'{param} names no file; give "file": {{"file_data": "data:application/pdf;base64,..."}}.', param
    )
