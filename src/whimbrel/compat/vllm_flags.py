"""vLLM's options that have nothing to set here. The commands and `LLM` take them, with a notice."""

# True if it takes a value.
UNNEEDED_OPTIONS = {
    "async_scheduling": False,
    "compilation_config": True,
    "disable_custom_all_reduce": False,
    "disable_log_stats": False,
    "distributed_executor_backend": True,
    "enable_chunked_prefill": False,
    "enable_log_requests": False,
    "enable_prompt_tokens_details": False,
    "max_seq_len_to_capture": True,
    "swap_space": True,
    "tokenizer_mode": True,
    "trust_remote_code": False,
    "uvicorn_log_level": True,
}
