"""The settings of a served model, and those of its server."""

import ipaddress
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from whimbrel.cluster.settings import ClusterSettings
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import (
    EngineSettings,
    Settings,
    absolute_path,
    byte_size,
    number,
    option,
    switch,
    whole_number,
)
from whimbrel.prompts.settings import PromptSettings
from whimbrel.serving.limits import Limits

# The keys of a generation config that set a default, and the argument of SamplingParams that each stands for.
GENERATION_KEYS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "max_tokens")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
    "max_new_tokens": "max_tokens",
}


def _object(value: Any) -> dict[str, Any]:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError("must be a JSON object")
    return value


def _generation_config(value: Any) -> dict[str, Any]:
    config = _object(value)
    if not config.keys() <= {*GENERATION_KEYS, "do_sample"}:
        raise ValueError(f"must have only the keys do_sample, {', '.join(GENERATION_KEYS)}")
    if not isinstance(config.get("do_sample", True), bool):
        raise ValueError("must have true or false for do_sample")
    return {"max_new_tokens" if key == "max_tokens" else key: value for key, value in config.items()}


def _names(value: Any) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else tuple(value)
    if not all(names):
        raise ValueError("must not be empty")
    return names


def _keys(value: Any) -> tuple[str, ...]:
    if not all(re.fullmatch(r"[!-~]+", key) for key in _names(value)):
        raise ValueError("must be ASCII without spaces, as a header carries it")
    return _names(value)


def _origins(value: Any) -> tuple[str, ...]:
    """An entry may be a JSON list, as in vLLM."""
    origins = [origin.lower() for entry in _names(value) for origin in re.findall(r'[^\s,"]+', entry.strip("[] "))]
    if not all(re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*]+/?", origin) for origin in origins):
        raise ValueError("must be origins such as http://localhost:3000, or *")
    return tuple(origin.removesuffix("/") for origin in origins)


def _hosts(value: Any) -> tuple[str, ...]:
    if not all(re.fullmatch(r"\*|[\w.-]+", host) for host in _names(value)):
        raise ValueError("must be host names without ports, or *")
    return tuple(host.lower() for host in _names(value))


def _path_prefix(value: Any) -> str:
    prefix = f"/{str(value).strip('/')}".removesuffix("/")
    if not re.fullmatch(r"(/[\w.~-]+)*", prefix, re.ASCII):
        raise ValueError("must be a path such as /llm")
    return prefix


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return f".{host}".removesuffix(".").endswith(".localhost")


@dataclass(frozen=True)
class ModelSettings(Settings):
    """Which model is served, under what names, and with what defaults."""

    model: str | None = option(None, "the same as MODEL")
    revision: str | None = option(None, "branch, tag or commit of a model on the hub")
    model_type: str | None = option(None, "refuse to start unless the checkpoint has this model_type")
    served_model_name: tuple[str, ...] = option((), "names of the model in the API (default: MODEL)", _names)
    system_prompt_file: str | None = option(None, "file of a system prompt for every conversation", absolute_path)
    override_generation_config: dict[str, Any] | None = option(  # noqa: RUF009
        None, """defaults of requests, such as '{"temperature": 0, "max_new_tokens": 256}'""", _generation_config
    )
    default_chat_template_kwargs: dict[str, Any] | None = option(  # noqa: RUF009
        None, """defaults for the chat template, such as '{"enable_thinking": false}'""", _object
    )
    prefill_assistant: bool = option(False, "continue a last message of the assistant's, as llama.cpp does", switch)
    strict_max_tokens: bool = option(False, "refuse a request whose prompt and max_tokens exceed the context", switch)
    preload: bool = option(False, "of several models, load at the start and keep loaded, as an only model is", switch)
    idle_timeout: float | None = option(
        None,
        "seconds without a request after which a model is unloaded; 0 is never (default: 300 with several models)",
        number(0, 10**9),
    )

    @property
    def names(self) -> tuple[str, ...]:
        return self.served_model_name or (str(self.model).removeprefix("ollama:"),)


@dataclass(frozen=True)
class ServerSettings(ModelSettings):
    host: str = option("127.0.0.1", "address to listen on; 0.0.0.0 is every interface")
    port: int = option(8000, "port to listen on; 0 takes a free one", whole_number(0, 65535), ("--http-port",))
    root_path: str = option("", "path under which a proxy passes requests on, such as /llm", _path_prefix)
    socket_port: int | None = option(None, "also speak the socket protocol, on this port", whole_number(0, 65535))
    api_key: tuple[str, ...] = option((), "keys, one of which a request must have as its bearer token", _keys)
    allowed_origins: tuple[str, ...] = option((), "origins whose pages may use the server (CORS), or *", _origins)
    allowed_hosts: tuple[str, ...] = option((), "more names for a server on loopback, such as its proxy's", _hosts)
    state_file: str | None = option(None, "write what /health gives to this file, once ready", absolute_path)
    disable_log_requests: bool = option(False, "log no line for a request", switch, ("--disable-uvicorn-access-log",))
    stream_by_default: bool = option(False, "stream the replies to requests that have no `stream` field", switch)
    max_body_size: int = option(128 * 2**20, "largest request body or frame, such as 64MiB", byte_size)
    max_stored_responses_size: int = option(256 * 2**20, "memory for stored responses; 0 stores none", byte_size)
    max_upload_size: int = option(2**31, "largest upload to transcribe, which is kept on disk", byte_size)
    max_json_depth: int = option(256, "most levels of nesting in a body or frame", whole_number(1, 400))
    max_json_values: int = option(2**22, "most values in a body or frame, judged by its punctuation", whole_number(1))
    client_timeout: float = option(
        300.0, "seconds for which a client may stall in sending or reading", number(0.01, 86400)
    )
    shutdown_timeout: float = option(60.0, "seconds that requests get to finish after SIGTERM", number(0, 86400))
    config: str | None = option(None, "TOML file of settings, with a table for each model", absolute_path)
    max_loaded_models: int | None = option(None, "models in memory at once (default: as many as fit)", whole_number(1))
    max_loaded_size: int | None = option(
        None, "size of the files of the models in memory at once, such as 12GiB (default: what fits)", byte_size
    )


@dataclass(frozen=True)
class ModelSpec:
    """All the settings of one model."""

    settings: ModelSettings
    engine: EngineSettings = field(default_factory=EngineSettings)
    prompts: PromptSettings = field(default_factory=PromptSettings)
    workers: ClusterSettings = field(default_factory=ClusterSettings)
    limits: Limits = field(default_factory=Limits)
    is_context_a_cap: bool = False  # its max_model_len is that of all models, so this one may have fewer positions

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return tuple(entry.partition("=")[0] for entry in self.engine.lora_modules)

    @property
    def names(self) -> tuple[str, ...]:
        """Its own, and then those of its adapters."""
        return (*self.settings.names, *self.adapter_names)


def check_names(specs: Sequence[ModelSpec]) -> None:
    """A name must lead to one model or adapter."""
    seen: set[str] = set()
    for spec in specs:
        if taken := [name for name in spec.adapter_names if name in spec.settings.names]:
            raise StartupError(f"{taken[0]} names both the model and an adapter; rename it in --lora-modules.")
        if taken := [name for name in spec.names if name in seen]:
            raise StartupError(f"Two models answer to {taken[0]}; give one another served-model-name or adapter name.")
        seen.update(spec.names)
