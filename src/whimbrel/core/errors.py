"""The errors that users see. Each message says what was wrong and what to do."""


class WhimbrelError(Exception):
    """An error whose message is meant for the user, so an entry point shows it without a traceback."""


class StartupError(WhimbrelError, ValueError):
    """A setting, a checkpoint or this machine keeps the model from starting."""


class RequestError(WhimbrelError, ValueError):
    """One request is at fault, and no other is affected."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status


class ContextError(RequestError):
    """A prompt was found too long before all of it was read. The served model, which knows the limit, says more."""


def overflow_words(context_tokens: int, num_tokens: int | None = None) -> str:
    """Agents shorten their history only when they find OpenAI's or Anthropic's wording in an error. This has both."""
    words = f"This model's maximum context length is {context_tokens} tokens, so the prompt is too long"
    if num_tokens is None:
        return f"{words}."
    return f"{words}: {num_tokens} tokens > {min(context_tokens, num_tokens - 1)} maximum."


class WorkerError(WhimbrelError, RuntimeError):
    """No worker could finish a request that was in order."""
