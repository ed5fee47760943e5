"""The OpenAPI document. The routes read and write JSON by hand, so FastAPI's own would show no bodies."""

from typing import NamedTuple

from pydantic import AliasChoices, BaseModel
from pydantic.json_schema import models_json_schema

import whimbrel
from whimbrel.core.sampling import RANGES
from whimbrel.server.openai.bodies import ChatBody, CompletionBody
from whimbrel.server.schemas import COMPONENTS, PROMPTS, REQUEST_FIELDS, TEXT, Schema, named
from whimbrel.server.tokenize import DetokenizeBody, TokenizeBody
from whimbrel.serving.limits import Limits
from whimbrel.serving.settings import ServerSettings

_BODIES: tuple[type[BaseModel], ...] = (ChatBody, CompletionBody, TokenizeBody, DetokenizeBody)


class _Operation(NamedTuple):
    name: str
    summary: str
    takes: str | None
    gives: str | None  # None for plain text
    streams: str | None = None


_HEALTH = "The server's state; without a key that it needs, the status alone"
OPERATIONS = {
    "POST /v1/chat/completions": _Operation(
        "chat", "Answer a conversation", "ChatBody", "ChatCompletion", "ChatCompletionChunk"
    ),
    "POST /v1/completions": _Operation("complete", "Continue prompts", "CompletionBody", "Completion", "Completion"),
    "GET /v1/models": _Operation("list_models", "The names of the model and its adapters", None, "Models"),
    "GET /v1/models/{name}": _Operation("get_model", "One of those names", None, "Model"),
    "POST /tokenize": _Operation("tokenize", "The tokens of a text or a conversation", "TokenizeBody", "Tokens"),
    "POST /detokenize": _Operation("detokenize", "The text of some tokens", "DetokenizeBody", "Text"),
    "GET /health": _Operation("health", _HEALTH, None, "Health"),
    "GET /v1/health": _Operation("v1_health", _HEALTH, None, "Health"),
    "GET /props": _Operation("props", "The model and its defaults, as from llama.cpp", None, "Props"),
    "GET /lora-adapters": _Operation("list_adapters", "The adapters and their scales", None, "Adapters"),
    "POST /lora-adapters": _Operation("scale_adapters", "Set scales; those left out get 0", "AdapterScales", "Success"),
    "GET /metrics": _Operation("metrics", "Figures for Prometheus", None, None),
}
_ERRORS = {
    400: "The request is wrong, or past a limit",
    401: "The server needs an API key",
    403: "The Origin or the Host is foreign",
    404: "No model has that name",
    413: "The body is too large",
    429: "The queue is full",
    503: "The server is loading or stopping, or no worker could finish the request",
}


def document(settings: ServerSettings, limits: Limits) -> Schema:
    paths: Schema = {}
    for route, operation in OPERATIONS.items():
        method, path = route.split()
        paths.setdefault(path, {})[method.lower()] = described = _describe(operation)
        if "{name}" in path:
            described["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": TEXT}]
        if settings.api_key:
            described["security"] = [{"key": []}, {}] if operation.gives == "Health" else [{"key": []}]
    keys = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}} if settings.api_key else {}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Whimbrel", "version": whimbrel.__version__},
        "paths": paths,
        "components": {"schemas": _request_schemas(limits) | COMPONENTS, **keys},
    }


def _describe(operation: _Operation) -> Schema:
    content = _json(operation.gives) if operation.gives else {"text/plain": {"schema": TEXT}}
    description = operation.summary
    if operation.streams:
        content["text/event-stream"] = {"schema": named(operation.streams)}
        description += ". With `stream`, each event holds a chunk or an Error, and the last one [DONE]."
    statuses = [status for status in _ERRORS if operation.takes or status not in (400, 413, 429)]
    errors = {str(status): {"description": _ERRORS[status], "content": _json("Error")} for status in statuses}
    responses = {"200": {"description": description, "content": content}, **errors}
    body = {"requestBody": {"required": True, "content": _json(operation.takes)}} if operation.takes else {}
    return {"operationId": operation.name, "summary": operation.summary, **body, "responses": responses}


def _json(name: str) -> Schema:
    return {"application/json": {"schema": named(name)}}


def _request_schemas(limits: Limits) -> Schema:
    _, made = models_json_schema(
        [(body, "validation") for body in _BODIES], by_alias=False, ref_template=named("{model}")["$ref"]
    )
    schemas = made["$defs"]
    ranges = {name: {"minimum": lowest, "maximum": highest} for name, (_, lowest, highest) in RANGES.items()}
    ranges["n"]["maximum"] = limits.max_n
    for name in ("logprobs", "top_logprobs", "prompt_logprobs"):
        ranges[name] = {"minimum": 0, "maximum": limits.max_logprobs}
    for body in _BODIES:
        properties = schemas[body.__name__]["properties"]
        properties |= {name: schema for name, schema in REQUEST_FIELDS.items() if name in properties}
        properties |= {name: properties[name] | bounds for name, bounds in ranges.items() if name in properties}
        for name, field in body.model_fields.items():
            if isinstance(field.validation_alias, AliasChoices):
                properties |= dict.fromkeys(field.validation_alias.choices, properties[name])
    schemas["CompletionBody"]["properties"]["prompt"] = PROMPTS
    return schemas
