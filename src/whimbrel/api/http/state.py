"""What the routes share."""

import time
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request

from whimbrel.api.service import Service
from whimbrel.api.settings import ServerSettings
from whimbrel.cluster.cluster import Cluster
from whimbrel.core.errors import RequestError


@dataclass
class ServerState:
    settings: ServerSettings
    cluster: Cluster
    service: Service | None = None  # None while the model loads
    sampling_defaults: dict[str, Any] = field(default_factory=dict)
    is_draining: bool = False
    started_at: int = field(default_factory=lambda: int(time.time()))

    def ready_service(self) -> Service:
        if self.is_draining:
            raise RequestError("The server is shutting down; send the request to another.", status=503)
        if self.service is None:
            raise RequestError("Loading model", status=503)
        return self.service

    def model_name(self, requested: str | None) -> str:
        """There is one model, so any name reaches it. The reply says which one answered."""
        names = self.settings.names
        return requested if requested is not None and requested in names else names[0]


def state_of(request: Request) -> ServerState:
    return request.app.state.server
