"""The server's own settings."""

from dataclasses import dataclass
from typing import Any

from whimbrel.core.settings import Settings, byte_size, number, option, switch, whole_number

# vLLM's options that have nothing to set here. Both doors take them, with a notice. True if it takes a value.
UNNEEDED_OPTIONS = {
    "async_scheduling": False,
    "compilation_config": True,
    "disable_custom_all_reduce": False,
    "disable_log_requests": False,
    "disable_log_stats": False,
    "disable_uvicorn_access_log": False,
    "distributed_executor_backend": True,
    "enable_chunked_prefill": False,
    "enable_log_requests": False,
    "enable_prompt_tokens_details": False,
    "max_logprobs": True,
    "max_seq_len_to_capture": True,
    "swap_space": True,
    "tokenizer_mode": True,
    "trust_remote_code": False,
    "uvicorn_log_level": True,
}


def _names(value: Any) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else tuple(value)
    if not all(names):
        raise ValueError("must not be empty")
    return names


@dataclass(frozen=True)
class ServerSettings(Settings):
    model: str | None = option(None, "the same as MODEL")
    revision: str | None = option(None, "branch, tag or commit of a model on the hub")
    model_type: str | None = option(None, "refuse to start unless the checkpoint has this model_type")
    served_model_name: tuple[str, ...] = option((), "names of the model in the API (default: MODEL)", _names)
    host: str = option("127.0.0.1", "address to listen on; 0.0.0.0 is every interface")
    port: int = option(8000, "port to listen on; 0 takes a free one", whole_number(0, 65535), ("--http-port",))
    stream_by_default: bool = option(False, "stream the replies to requests that have no `stream` field", switch)
    max_body_size: int = option(128 * 2**20, "largest request body, such as 64MiB", byte_size)
    shutdown_timeout: float = option(60.0, "seconds that requests get to finish after SIGTERM", number(0, 86400))

    @property
    def names(self) -> tuple[str, ...]:
        return self.served_model_name or (str(self.model),)
