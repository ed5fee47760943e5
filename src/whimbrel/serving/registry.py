"""The model behind a server's ports: loading, ready or stopping, and the names that reach it."""

import time

from whimbrel.cluster.cluster import Cluster
from whimbrel.core.errors import RequestError
from whimbrel.prompts.settings import PromptSettings
from whimbrel.serving.access_log import AccessLog
from whimbrel.serving.limits import Limits
from whimbrel.serving.loading import load_model
from whimbrel.serving.served_model import ServedModel
from whimbrel.serving.settings import ServerSettings


class ModelRegistry:
    """What the HTTP routes and the socket share."""

    def __init__(
        self, settings: ServerSettings, cluster: Cluster, limits: Limits | None = None, launched_at: float | None = None
    ) -> None:
        self.settings = settings
        self.cluster = cluster
        self.limits = limits or Limits()
        self.access_log = AccessLog(is_quiet=settings.disable_log_requests)
        self.served: ServedModel | None = None  # None while it loads
        self.is_draining = False
        self.created = int(time.time())
        self.load_seconds = 0.0
        self._launched_at = launched_at or time.monotonic()

    async def load(self, prompt_settings: PromptSettings) -> ServedModel:
        """Load the model, and then let requests in. Raises StartupError."""
        self.served = await load_model(self.settings, self.cluster, prompt_settings, self.limits)
        self.load_seconds = time.monotonic() - self._launched_at
        return self.served

    def find(self, name: str | None = None) -> ServedModel:
        """The model that answers to `name`. Raises RequestError, with 503 while none takes requests."""
        if self.is_draining:
            raise RequestError("The server is shutting down; send the request to another.", status=503)
        if self.served is None:
            raise RequestError("Loading model", status=503)
        self.served.check_name(name)
        return self.served
