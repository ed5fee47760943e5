"""The errors that users see. Each message says what was wrong and what to do."""


class WhimbrelError(Exception):
    """An error whose message is meant for the user, so a door shows it without a traceback."""


class StartupError(WhimbrelError, ValueError):
    """A setting, a checkpoint or this machine keeps the model from starting."""


class RequestError(WhimbrelError, ValueError):
    """One request is at fault, and no other is affected."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status


class WorkerError(WhimbrelError, RuntimeError):
    """No worker could finish a request that was in order."""
