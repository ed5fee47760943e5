"""Figures for Prometheus, under vLLM's names where it has the same figure."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any

from whimbrel.serving.completion import Completion
from whimbrel.serving.managed_model import ManagedModel

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]

# name: (field of EngineLoad, meaning). A name that ends in _total is a counter.
_OF_WORKERS = {
    "vllm:num_requests_running": ("num_running", "Requests in the running batch."),
    "vllm:num_requests_waiting": ("num_waiting", "Requests in the queue."),
    "vllm:kv_cache_usage_perc": ("kv_cache_usage", "Share of the KV blocks that requests hold, from 0 to 1."),
    "vllm:prompt_tokens_total": ("num_prompt_tokens", "Prompt tokens, cached or not."),
    "vllm:generation_tokens_total": ("num_output_tokens", "Output tokens."),
    "vllm:prefix_cache_queries_total": ("num_prompt_tokens", "Prompt tokens that were sought in the cache."),
    "vllm:prefix_cache_hits_total": ("num_cached_tokens", "Prompt tokens that were found in the cache."),
    "vllm:num_preemptions_total": ("num_preemptions", "Times that a request gave up its KV for lack of memory."),
    "vllm:spec_decode_num_drafts_total": ("num_drafts", "Times that a request had guesses in a step."),
    "vllm:spec_decode_num_draft_tokens_total": ("num_draft_tokens", "Guessed tokens."),
    "vllm:spec_decode_num_accepted_tokens_total": ("num_accepted_tokens", "Guessed tokens that were right."),
    "whimbrel:model_draft_tokens_total": ("num_model_draft_tokens", "Guesses of a draft model or an MTP block."),
    "whimbrel:model_accepted_tokens_total": ("num_model_accepted_tokens", "Those of them that were right."),
    "whimbrel:encoder_cache_hits_total": ("num_encoder_hits", "Media items whose encoding was cached."),
    "whimbrel:encoder_cache_misses_total": ("num_encoder_misses", "Media items that were encoded."),
    "whimbrel:disk_cache_hits_total": ("num_restored_tokens", "Prompt tokens that were read from --prompt-cache-dir."),
    "whimbrel:disk_cache_written_bytes_total": ("num_saved_bytes", "Bytes written to --prompt-cache-dir."),
    "whimbrel:disk_cache_errors_total": ("num_disk_errors", "Damaged entries, and reads and writes that failed."),
    "whimbrel:disk_cache_unsaved_blocks": ("num_unsaved_blocks", "Blocks that wait to be written."),
}


class _Histogram:
    """prometheus_client's own takes a lock and walks its buckets for each value, and here each token is one."""

    def __init__(self, name: str, meaning: str, bounds: Sequence[float]) -> None:
        self.name, self.meaning, self.bounds = name, meaning, bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, value: float, count: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += count
        self.total += value * count


class Metrics:
    def __init__(self) -> None:
        self._first_token = _Histogram("vllm:time_to_first_token_seconds", "From arrival to the first token.", _SECONDS)
        self._between_tokens = _Histogram("vllm:inter_token_latency_seconds", "From one token to the next.", _SECONDS)
        self._per_token = _Histogram(
            "vllm:request_time_per_output_token_seconds", "A request's mean time between tokens.", _SECONDS
        )
        self._whole = _Histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.", _SECONDS)
        self._prompt_tokens = _Histogram("vllm:request_prompt_tokens", "Prompt tokens of a request.", _TOKENS)
        self._output_tokens = _Histogram("vllm:request_generation_tokens", "Output tokens of a request.", _TOKENS)
        self._endings = Counter({"stop": 0, "length": 0, "abort": 0})
        self._transcribed_seconds = 0.0

    def observe_transcription(self, received_at: float, audio_seconds: float, is_whole: bool) -> None:
        self._endings["stop" if is_whole else "abort"] += 1
        if is_whole:
            self._whole.add(time.monotonic() - received_at)
            self._transcribed_seconds += audio_seconds

    def observe(self, completion: Completion, received_at: float, is_streamed: bool) -> None:
        """Count a request that is over."""
        num_unfinished = len(completion.arrivals) - len(completion.finish_reasons)
        self._endings.update(completion.finish_reasons, abort=num_unfinished)
        if not any(completion.arrivals):
            return
        first_seconds = completion.started_at - received_at + completion.prompt_seconds
        self._first_token.add(first_seconds)
        if num_unfinished:
            return
        usage = completion.usage
        self._whole.add(first_seconds + completion.output_seconds)
        self._prompt_tokens.add(usage.num_prompt_tokens)
        self._output_tokens.add(usage.num_output_tokens)
        if (num_gaps := usage.num_output_tokens - len(completion.arrivals)) <= 0:
            return
        mean_gap = sum(times[-1] - times[0] for times in completion.arrivals) / num_gaps
        self._per_token.add(mean_gap)
        if is_streamed:
            for times in completion.arrivals:
                for earlier, later in pairwise(times):
                    self._between_tokens.add(later - earlier)
        else:  # its tokens came from the worker in bulk
            self._between_tokens.add(mean_gap, num_gaps)

    def families(self, model: ManagedModel) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        model_name = model.name

        def family(name: str, meaning: str, label: str | None, values: dict[Any, float]) -> Any:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            made = kind(name, meaning, labels=["model_name", label] if label else ["model_name"])
            for key, value in values.items():
                made.add_metric([model_name, str(key)] if label else [model_name], value)
            return made

        workers = model.workers()
        for name, (field, meaning) in _OF_WORKERS.items():
            yield family(name, meaning, "engine", {each.id: getattr(each.load, field) for each in workers if each.load})
        readiness: dict[int, float] = {each.id: each.state == "ready" for each in workers}
        yield family("whimbrel:worker_ready", "1 while the worker takes requests.", "engine", readiness)
        yield family("whimbrel:model_loaded", "1 while the model is loaded.", None, {0: model.served is not None})
        yield family("whimbrel:model_loads_total", "Times that the model was loaded.", None, {0: model.num_loads})
        yield family("whimbrel:model_load_failures_total", "Loads that failed.", None, {0: model.num_failed_loads})
        num_failovers = model.cluster.num_failovers if model.cluster else 0
        yield family("whimbrel:failovers_total", "Requests that outlived a worker.", None, {0: num_failovers})
        yield family("vllm:request_success_total", "Answers that are over.", "finished_reason", dict(self._endings))
        if "transcribe" in model.facts.tasks:
            yield family("whimbrel:transcribed_seconds_total", "Of recordings.", None, {0: self._transcribed_seconds})
        for histogram in vars(self).values():
            if isinstance(histogram, _Histogram):
                made = HistogramMetricFamily(histogram.name, histogram.meaning, labels=["model_name"])
                edges = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
                made.add_metric(
                    [model_name], list(zip(edges, accumulate(histogram.counts), strict=True)), histogram.total
                )
                yield made


def render(models: Sequence[ManagedModel], metrics: Mapping[str, Metrics]) -> bytes:
    """Prometheus wants each figure once, with the samples of all models together."""
    from prometheus_client import generate_latest

    merged: dict[str, Any] = {}
    for model in models:
        for family in metrics[model.name].families(model):
            if family.name in merged:
                merged[family.name].samples += family.samples
            else:
                merged[family.name] = family
    collector: Any = SimpleNamespace(collect=merged.values)
    return generate_latest(collector)
