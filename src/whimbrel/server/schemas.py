"""JSON Schemas of what the routes give, and of the request fields that are read by hand. Tests hold replies to them."""

from typing import Any, TypeAlias

Schema: TypeAlias = dict[str, Any]

TEXT: Schema = {"type": "string"}
WHOLE: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
BOOLEAN: Schema = {"type": "boolean"}
OBJECT: Schema = {"type": "object"}


def record(required: dict[str, Schema], **optional: Schema) -> Schema:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def nullable(*schemas: Schema) -> Schema:
    return either(*schemas, {"type": "null"})


def one_of(*words: str) -> Schema:
    return {"type": "string", "enum": list(words)}


def named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


_IDS = list_of(WHOLE)
_MODALITIES = list_of(one_of("text", "image", "audio", "video"))
_TOKEN = {"token": TEXT, "logprob": NUMBER, "bytes": _IDS}
_FUNCTION = record({}, name=TEXT, arguments=TEXT)
_SAID = {
    "content": nullable(TEXT),
    "reasoning_content": nullable(TEXT),
    "reasoning": nullable(TEXT),
    "tool_calls": list_of(record({}, index=WHOLE, id=TEXT, type=one_of("function"), function=_FUNCTION)),
}
_CHAT_LOGPROBS = nullable(record({"content": list_of(record(_TOKEN | {"top_logprobs": list_of(record(_TOKEN))}))}))
_TEXT_LOGPROBS = nullable(
    record(
        {
            "tokens": list_of(TEXT),
            "token_logprobs": list_of(nullable(NUMBER)),
            "top_logprobs": list_of(nullable({"type": "object", "additionalProperties": NUMBER})),
            "text_offset": _IDS,
        }
    )
)
_SPEEDS = ("ms", "per_token_ms", "per_second")
_LOAD = ("num_running", "num_waiting", "num_pending_tokens", "num_prompt_tokens", "num_cached_tokens")
_LOAD_MORE = ("num_output_tokens", "num_preemptions", "num_encoder_hits", "num_encoder_misses")


def _reply(kind: str, **choice: Schema) -> Schema:
    choices = record(
        {"index": WHOLE, "finish_reason": nullable(one_of("stop", "length", "tool_calls")), **choice},
        stop_reason=nullable(TEXT, WHOLE),
        token_ids=_IDS,
        prompt_token_ids=_IDS,
        prompt_logprobs=list_of(nullable(OBJECT)),
    )
    return record(
        {"id": TEXT, "object": one_of(kind), "created": WHOLE, "model": TEXT, "choices": list_of(choices)},
        usage=nullable(named("Usage")),
        timings=named("Timings"),
        timing=record({"elapsed_seconds": NUMBER}),
        system_prompt=record({"default_injected": BOOLEAN, "sha256": nullable(TEXT)}),
    )


def _media_part(kind: str, **options: Schema) -> Schema:
    return record({"type": one_of(kind), kind: either(TEXT, record({"url": TEXT}, **options))})


# Of request fields whose type pydantic does not know, by name.
REQUEST_FIELDS: dict[str, Schema] = {
    "messages": list_of(named("Message")),
    "stop": nullable(TEXT, list_of(TEXT)),
    "lora": nullable(named("AdapterScales")),
    "tools": nullable(list_of(record({"type": one_of("function"), "function": named("Function")}))),
    "tool_choice": nullable(one_of("none", "auto", "required"), OBJECT),
}
PROMPTS = either(TEXT, _IDS, list_of(either(TEXT, _IDS)))

COMPONENTS: dict[str, Schema] = {
    "Message": record(
        {"role": one_of("system", "developer", "user", "assistant", "tool")},
        **_SAID | {"content": nullable(TEXT, list_of(named("Part")))},
        name=TEXT,
        tool_call_id=TEXT,
    ),
    "Part": either(
        record({"type": one_of("text"), "text": TEXT}),
        _media_part("image_url", detail=one_of("auto", "low", "high", "original")),
        _media_part("audio_url"),
        _media_part("video_url", fps=NUMBER, max_frames=WHOLE),
        record({"type": one_of("input_audio"), "input_audio": record({"data": TEXT}, format=TEXT)}),
    ),
    "Function": record({"name": TEXT}, description=TEXT, parameters=OBJECT, strict=nullable(BOOLEAN)),
    "AdapterScales": list_of(record({"id": WHOLE, "scale": NUMBER})),
    "ChatCompletion": _reply(
        "chat.completion", message=record({"role": one_of("assistant")}, **_SAID), logprobs=_CHAT_LOGPROBS
    ),
    "ChatCompletionChunk": _reply(
        "chat.completion.chunk", delta=record({}, role=one_of("assistant"), **_SAID), logprobs=_CHAT_LOGPROBS
    ),
    "Completion": _reply("text_completion", text=TEXT, logprobs=_TEXT_LOGPROBS),
    "Usage": record(
        dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), WHOLE)
        | {"prompt_tokens_details": record({"cached_tokens": WHOLE})}
    ),
    "Timings": record(
        dict.fromkeys(("cache_n", "prompt_n", "predicted_n"), WHOLE)
        | {f"{phase}_{speed}": NUMBER for phase in ("prompt", "predicted") for speed in _SPEEDS}
    ),
    "Model": record(
        {"id": TEXT, "object": one_of("model"), "created": WHOLE, "owned_by": TEXT, "max_model_len": WHOLE},
        parent=nullable(TEXT),
    ),
    "Models": record({"object": one_of("list"), "data": list_of(named("Model"))}),
    "Worker": record(
        {
            "id": WHOLE,
            "pid": nullable(WHOLE),
            "state": TEXT,
            "load": nullable(record(dict.fromkeys(_LOAD + _LOAD_MORE, WHOLE) | {"kv_cache_usage": NUMBER})),
        }
    ),
    "Health": record(
        {"status": one_of("ok")},
        **dict.fromkeys(("backend", "model", "attention_implementation"), TEXT),
        **dict.fromkeys(("system_prompt_file", "system_prompt_sha256"), nullable(TEXT)),
        **dict.fromkeys(("system_prompt_bytes", "system_prompt_chars", "system_prompt_lines"), WHOLE),
        **dict.fromkeys(("context_tokens", "lora_modules", "adapter_tensor_count", "adapter_nonzero_tensors"), WHOLE),
        **dict.fromkeys(("image_max_soft_tokens", "cuda_allocated_bytes"), nullable(WHOLE)),
        **dict.fromkeys(("default_system_prompt", "cuda_available"), BOOLEAN),
        modalities=_MODALITIES,
        lora_scale=nullable(NUMBER),
        load_seconds=NUMBER,
        device_map=OBJECT,
        workers=list_of(named("Worker")),
    ),
    "Props": record(
        dict.fromkeys(("backend", "build_info", "model_alias", "model_path", "chat_template"), TEXT)
        | {"modalities": _MODALITIES, "total_slots": WHOLE, "is_sleeping": BOOLEAN}
        | {"default_generation_settings": record({"n_ctx": WHOLE, "params": OBJECT})}
    ),
    "Adapters": list_of(record({"id": WHOLE, "path": TEXT, "scale": NUMBER})),
    "Success": record({"success": BOOLEAN}),
    "Tokens": record(
        {
            "count": WHOLE,
            "max_model_len": WHOLE,
            "tokens": either(_IDS, list_of(record({"id": WHOLE, "piece": either(TEXT, _IDS)}))),
            "token_strs": nullable(list_of(nullable(TEXT))),
        }
    ),
    "Text": record({"prompt": TEXT, "content": TEXT}),
    "Error": record(
        {"error": record({"message": TEXT, "type": TEXT, "param": nullable(TEXT), "code": WHOLE})},
        status=one_of("loading", "draining"),
        workers=list_of(named("Worker")),
    ),
}
