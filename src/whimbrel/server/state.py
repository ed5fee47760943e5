"""What the routes share."""

import asyncio
import logging
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request

from whimbrel.cluster.cluster import Cluster
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.prompts.settings import PromptSettings
from whimbrel.server.metrics import Metrics
from whimbrel.serving.completion import Completion
from whimbrel.serving.limits import Limits
from whimbrel.serving.service import Service, find_checkpoint, in_background, sampling_defaults
from whimbrel.serving.settings import ServerSettings
from whimbrel.serving.system_prompt import SystemPrompt

_logger = logging.getLogger("whimbrel")


@dataclass
class ServerState:
    settings: ServerSettings
    cluster: Cluster
    limits: Limits = field(default_factory=Limits)
    service: Service | None = None  # None while the model loads
    sampling_defaults: dict[str, Any] = field(default_factory=dict)
    system_prompt: SystemPrompt | None = None
    is_draining: bool = False
    num_preparing: int = 0
    started_at: int = field(default_factory=lambda: int(time.time()))
    launched_at: float = field(default_factory=time.monotonic)
    load_seconds: float | None = None
    max_image_tokens: int | None = None
    metrics: Metrics = field(default_factory=Metrics)

    async def load(self, engine: EngineSettings, prompts: PromptSettings) -> Service:
        """Load the model, compute the system prompt's KV, and then let requests in. Raises StartupError."""
        settings, self.max_image_tokens = self.settings, prompts.max_image_tokens
        if settings.system_prompt_file:
            self.system_prompt = SystemPrompt.read(settings.system_prompt_file)
        if taken := [name for entry in engine.lora_modules if (name := entry.partition("=")[0]) in settings.names]:
            raise StartupError(f"{taken[0]} names both the model and an adapter; rename it in --lora-modules.")
        checkpoint = await in_background(lambda: find_checkpoint(str(settings.model), settings.revision, engine))
        model_type = checkpoint.config.get("model_type")
        if settings.model_type not in (None, model_type):
            raise StartupError(
                f"--model-type is {settings.model_type}, but {settings.model} is a {model_type} model; leave it out."
            )
        self.sampling_defaults = sampling_defaults(checkpoint, settings.override_generation_config)
        service = await Service.start(checkpoint, self.cluster, prompts, self.limits)
        if self.system_prompt:
            try:
                await self._compute_system_prompt(service)
            except RequestError as error:
                raise StartupError(f"The system prompt in {self.system_prompt.file_name} is refused. {error}") from None
        self.service, self.load_seconds = service, time.monotonic() - self.launched_at
        return service

    def ready_service(self) -> Service:
        if self.is_draining:
            raise RequestError("The server is shutting down; send the request to another.", status=503)
        if self.service is None:
            raise RequestError("Loading model", status=503)
        return self.service

    def check_queue(self) -> None:
        """Refuse a request that the server cannot take now."""
        self.ready_service()
        self.cluster.check_queue(1, self.num_preparing)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Hold a place in the queue while a request waits for its media, its tokens or its grammar."""
        self.check_queue()
        self.num_preparing += 1
        try:
            yield
        finally:
            self.num_preparing -= 1

    @property
    def model_names(self) -> tuple[str, ...]:
        return (*self.settings.names, *self.ready_service().adapters.ids_by_name)

    def model_name(self, requested: str | None) -> str:
        """Any name reaches the model, unless it could be a misspelt adapter's. The reply says which one answered."""
        names = self.model_names
        if requested and requested not in names and names != self.settings.names:
            raise RequestError(f"No model is named {requested!r:.100}; /v1/models lists the names.", "model", 404)
        return requested if requested is not None and requested in names else names[0]

    async def chat_prompt(self, messages: Any, *, with_system_prompt: bool = True, **options: Any) -> PreparedPrompt:
        """`PromptBuilder.from_messages`, with the server's system prompt and its defaults for the template."""
        self.limits.check_messages(messages)
        return await self._chat_prompt(self.ready_service(), messages, with_system_prompt, options)

    def check_context(self, prompts: Sequence[PreparedPrompt], sampling: SamplingParams) -> None:
        if self.settings.strict_max_tokens and sampling.max_tokens:
            num_tokens = max((len(prepared.prompt.token_ids) for prepared in prompts), default=0)
            if num_tokens + sampling.max_tokens > (limit := self.ready_service().info.context_tokens):
                raise RequestError(
                    f"The prompt has {num_tokens} tokens and max_tokens is {sampling.max_tokens}, but the context "
                    f"is {limit} tokens. Shorten the prompt, or lower max_tokens.",
                    "max_tokens",
                )

    def record(
        self,
        route: str,
        status: int,
        received_at: float,
        reply: Completion | None = None,
        is_streamed: bool = False,
        request_id: str | None = None,
    ) -> None:
        """Count a request that is over, and log one line that holds none of its content."""
        if reply:
            self.metrics.observe(reply, received_at, is_streamed)
        if self.settings.disable_log_requests:
            return
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {route} {status} {time.monotonic() - received_at:.3f}s"
        line += f" id={reply.id if reply else request_id or uuid.uuid4().hex}"
        if reply:
            usage, is_whole = reply.usage, len(reply.finish_reasons) == len(reply.arrivals)
            ending = ",".join(sorted(set(reply.finish_reasons))) if is_whole else "abort"
            line += f" prompt={usage.num_prompt_tokens} cached={usage.num_cached_tokens}"
            line += f" output={usage.num_output_tokens} finish={ending} worker={reply.worker_id}"
        _logger.info(line)

    async def _chat_prompt(
        self, service: Service, messages: Any, with_system_prompt: bool, options: dict[str, Any]
    ) -> PreparedPrompt:
        arguments = (self.settings.default_chat_template_kwargs or {}) | (options.get("chat_template_kwargs") or {})
        options = options | {"chat_template_kwargs": arguments}
        system_prompt = self.system_prompt if with_system_prompt else None
        with system_prompt.put_before(messages) if system_prompt else nullcontext(messages) as merged:
            return await service.prompts.from_messages(merged, **options)

    async def _compute_system_prompt(self, service: Service) -> None:
        """Each served name has KV of its own. Those that would push the first out of the pool are left cold."""
        prepared = await self._chat_prompt(service, [{"role": "user", "content": "Hello"}], True, {})
        num_that_fit = max(service.info.kv_capacity_tokens // len(prepared.prompt.token_ids) - 1, 1)
        for name in [None, *service.adapters.ids_by_name][:num_that_fit]:
            adapters = service.adapters.choose(name)
            replies = [
                service.submit([prepared], SamplingParams(max_tokens=1), adapters=adapters, worker_id=worker.id)
                for worker in self.cluster.workers()
            ]
            await asyncio.gather(*(reply.whole() for reply in replies))


def state_of(request: Request) -> ServerState:
    return request.app.state.server
