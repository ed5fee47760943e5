"""The OpenAPI document, made from the endpoints' Structs."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

import whimbrel
from whimbrel.core.sampling import RANGES
from whimbrel.server.endpoint import Endpoint
from whimbrel.server.errors import AnthropicError, Error, OllamaError, error_shape
from whimbrel.server.health import Health, Status, Unhealthy
from whimbrel.server.openai.messages import Message, Tool
from whimbrel.serving.limits import Limits

Schema = dict[str, Any]

_TEXT = {"type": "string"}
_ERRORS = {
    400: "The request is wrong, or past a limit",
    401: "The server needs an API key",
    403: "The Origin or the Host is foreign",
    404: "No model has that name",
    413: "The body is too large",
    429: "The queue is full",
    503: "The server is loading or stopping, or no worker could finish the request",
}


def document(endpoints: Sequence[Endpoint], limits: Limits, has_key: bool) -> Schema:
    described = [endpoint for endpoint in endpoints if endpoint.operation_id]
    kinds = [kind for each in described for kind in (each.takes, each.gives, each.may_give, each.streams) if kind]
    kinds += [Error, AnthropicError, OllamaError, Status, Unhealthy, Message, Tool]
    references, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schema_of = dict(zip(kinds, references, strict=True)).__getitem__
    paths: Schema = {}
    for endpoint in described:
        operation = _operation(endpoint, schema_of)
        if has_key:
            operation["security"] = [{"key": []}, {}] if endpoint.gives is Health else [{"key": []}]
        paths.setdefault(endpoint.path.replace(":path}", "}"), {})[endpoint.method.lower()] = operation
        if isinstance(endpoint.takes, type) and issubclass(endpoint.takes, msgspec.Struct):
            _add_ranges(schemas[endpoint.takes.__name__]["properties"], limits)
    components: Schema = {"schemas": schemas}
    if has_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Whimbrel", "version": whimbrel.__version__},
        "servers": [{"url": "."}],  # wherever a proxy has put this document
        "paths": paths,
        "components": components,
    }


def _operation(endpoint: Endpoint, schema_of: Callable[[Any], Schema]) -> Schema:
    content = _json(schema_of(endpoint.gives)) if endpoint.gives else {"text/plain": {"schema": _TEXT}}
    if endpoint.may_give:
        content = _json({"anyOf": [schema_of(endpoint.gives), schema_of(endpoint.may_give)]})
    content |= {media_type: {"schema": _TEXT} for media_type in endpoint.text_types}
    description = endpoint.summary
    if endpoint.streams:
        content[endpoint.stream_type] = {"schema": schema_of(endpoint.streams)}
        description += ". With `stream`, each event holds a piece of the reply, or an error."
        description += " The last one holds [DONE]." if endpoint.path.endswith("completions") else ""
    responses: Schema = {"200": {"description": description, "content": content}}
    for status, meaning in _ERRORS.items():
        if endpoint.takes or status not in (400, 413, 429):
            responses[str(status)] = {"description": meaning, "content": _json(schema_of(error_shape(endpoint.path)))}
    if endpoint.gives is Health:
        responses["200"]["content"] = _json({"anyOf": [schema_of(Health), schema_of(Status)]})
        responses["503"]["content"] = _json(schema_of(Unhealthy))
    operation: Schema = {"operationId": endpoint.operation_id, "summary": endpoint.summary, "responses": responses}
    if endpoint.takes:
        operation["requestBody"] = {
            "required": True,
            "content": {endpoint.body_type: {"schema": schema_of(endpoint.takes)}},
        }
    if "{name" in endpoint.path:
        operation["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": _TEXT}]
    return operation


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _add_ranges(properties: Schema, limits: Limits) -> None:
    """SamplingParams and Limits check them, so the Structs do not know them."""
    ranges = {name: {"minimum": lowest, "maximum": highest} for name, (_, lowest, highest) in RANGES.items()}
    ranges["n"]["maximum"] = limits.max_n
    for name in ("logprobs", "top_logprobs", "prompt_logprobs"):
        ranges[name] = {"minimum": 0, "maximum": limits.max_logprobs}
    for name in ranges.keys() & properties.keys():
        properties[name] = properties[name] | ranges[name]
