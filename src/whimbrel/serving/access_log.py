"""The record of requests that are over."""

import logging
import time
import uuid
from collections.abc import Sequence

from whimbrel.serving.completion import Completion
from whimbrel.serving.metrics import Metrics

_logger = logging.getLogger("whimbrel")


class AccessLog:
    def __init__(self, model_names: Sequence[str], is_quiet: bool = False) -> None:
        self.metrics = {name: Metrics() for name in model_names}
        self._is_quiet = is_quiet

    def record(
        self,
        route: str,
        status: int,
        received_at: float,
        completion: Completion | None = None,
        is_streamed: bool = False,
        request_id: str | None = None,
    ) -> None:
        """Count a request, and log one line that holds none of its content."""
        if completion and completion.model_name:
            self.metrics[completion.model_name].observe(completion, received_at, is_streamed)
        if self._is_quiet:
            return
        line = f"{route} {status} {time.monotonic() - received_at:.3f}s"
        line += f" id={completion.id if completion else request_id or uuid.uuid4().hex}"
        if completion:
            usage = completion.usage
            is_whole = len(completion.finish_reasons) == completion.num_answers
            ending = ",".join(sorted(set(completion.finish_reasons))) if is_whole else "abort"
            line += f" prompt={usage.num_prompt_tokens} cached={usage.num_cached_tokens}"
            line += f" output={usage.num_output_tokens} finish={ending} worker={completion.worker_id}"
            if len(self.metrics) > 1:
                line += f" model={completion.model_name}"
        _logger.info(line)
