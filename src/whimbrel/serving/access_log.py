"""The record of requests that are over."""

import json
import logging
import re
import time
import uuid
from collections.abc import Sequence

from whimbrel.serving.completion import Completion
from whimbrel.serving.metrics import Metrics

_logger = logging.getLogger("whimbrel")

_MAX_CAUSE_CHARACTERS = 400
# Where an error starts to repeat what the client sent: a value in quotes or brackets, a URL, a file's name, or the
# words of a template or a compiler after a colon.
_REPEATED_CONTENT = re.compile(r"""(?:^| )b?['"\[{]| \S*://|(?<=\]) \(|(?<=[a-z)]):\s(?!\d+ tokens >)""")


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
        cause: str | None = None,
    ) -> None:
        """Count a request, and log one line that holds none of its content. `cause` is that of a refusal."""
        if completion and completion.model_name:
            self.metrics[completion.model_name].observe(completion, received_at, is_streamed)
        if self._is_quiet:
            return
        line = f"{route} {status} {time.monotonic() - received_at:.3f}s"
        line += f" id={request_id or (completion.id if completion else uuid.uuid4().hex)}"
        if completion:
            usage = completion.usage
            is_whole = len(completion.finish_reasons) == completion.num_answers
            ending = ",".join(sorted(set(completion.finish_reasons))) if is_whole else "abort"
            line += f" prompt={usage.num_prompt_tokens} cached={usage.num_cached_tokens}"
            line += f" output={usage.num_output_tokens} finish={ending} worker={completion.worker_id}"
            if truncation := completion.truncation:
                line += f" truncated={'many' if truncation.tokens is None else truncation.tokens}"
            if len(self.metrics) > 1:
                line += f" model={completion.model_name}"
        if cause:
            line += f" cause={json.dumps(_without_content(cause))}"
        _logger.info(line)


def _without_content(message: str) -> str:
    start = _REPEATED_CONTENT.search(message)
    kept = message[: start.start()] + " ..." if start else message
    return kept[:_MAX_CAUSE_CHARACTERS]
