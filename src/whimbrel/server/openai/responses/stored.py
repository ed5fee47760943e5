"""What requests read of earlier responses."""

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from whimbrel.core.errors import RequestError
from whimbrel.server.encoding import JsonResponse
from whimbrel.server.endpoint import registry_of
from whimbrel.server.openai.responses.objects import DeletedResponse
from whimbrel.server.request_body import Json
from whimbrel.serving.json_input import parse_json_in_place
from whimbrel.serving.registry import ModelRegistry
from whimbrel.serving.response_store import ResponseStore, StoredResponse

_WHY_MISSING = "it was not stored, or was lost to a restart or to newer ones (--max-stored-responses-size)"


def find_response(store: ResponseStore, response_id: str, param: str) -> StoredResponse:
    if (entry := store.get(response_id)) is None:
        raise RequestError(f"No response has the id {response_id!r:.60}: {_WHY_MISSING}.", param, 404)
    return entry


def items_of(history: tuple[bytes, ...], registry: ModelRegistry) -> list[Json]:
    """Under the limits of a body, which they stand for. It is slow work, for a thread."""
    settings = registry.settings
    if sum(map(len, history)) > settings.max_body_size:
        fault = f"The stored conversation is larger than {settings.max_body_size} bytes (--max-body-size)."
        raise RequestError(fault, "previous_response_id", 413)
    lists = parse_json_in_place(b"[%s]" % b",".join(history), settings, "stored conversation")
    return [item for items in lists for item in items]


def with_references_resolved(items: list[Json], store: ResponseStore, max_bytes: int) -> list[Json]:
    """The id of an output item holds that of its response."""
    found: dict[str, Json] = {}
    resolved, num_bytes = [], 0
    for place, item in enumerate(items):
        if item.get("type") == "item_reference" or item.keys() == {"id"}:
            item_id = str(item.get("id"))
            key = item_id.partition("_")[2].partition("_")[0]
            if item_id not in found and (entry := store.get(f"resp_{key}")):
                found |= {each["id"]: each for each in msgspec.json.decode(entry.history[-1])}
            if item_id not in found:
                raise RequestError(f"No item has the id {item_id!r:.80}: {_WHY_MISSING}.", f"input[{place}]", 404)
            item = found[item_id]
            num_bytes += len(msgspec.json.encode(item))
            if num_bytes > max_bytes:
                raise RequestError(f"input refers to more than {max_bytes} bytes (--max-body-size).", "input", 413)
        resolved.append(item)
    return resolved


async def get_response(request: Request) -> Response:
    if request.query_params.get("stream") == "true":
        raise RequestError("A stored response cannot be streamed again; leave stream out.", "stream")
    store = registry_of(request).stored_responses
    return JsonResponse(find_response(store, request.path_params["name"], "response_id").reply)


async def delete_response(request: Request) -> Response:
    store, response_id = registry_of(request).stored_responses, request.path_params["name"]
    find_response(store, response_id, "response_id")
    store.remove(response_id)
    return JsonResponse(DeletedResponse(response_id))
