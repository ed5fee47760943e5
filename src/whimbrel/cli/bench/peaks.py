"""What the machine can do at best, and the share of it that a run reaches."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from whimbrel.core.request import NewTokens
from whimbrel.engine.engine import Engine

_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8, "int4": 4}
_PROBE_BYTES = 2**30  # far more than any cache holds


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    ops_per_second: float  # in the weights' precision
    attention_ops_per_second: float


def measure_limits(ops: Any, precision: str) -> Limits | None:
    """None if there is nothing to compare a run with."""
    if precision not in _BITS:  # a quantized checkpoint mixes types, so `Meter` does not know its bytes
        return None
    if ops.device == "cuda":
        return _gpu_limits()
    if ops.device != "cpu":
        return None
    return Limits(
        ops.pool.measure_bytes_per_second(np.ones(_PROBE_BYTES, np.uint8)),
        ops.pool.measure_ops_per_second(ops.core.Precision[precision]),
        ops.pool.measure_ops_per_second(ops.kv_precision(head_dim=128)),
    )


def _gpu_limits() -> Limits:
    import torch

    def seconds(work: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / 20

    torch.cuda.empty_cache()
    data = torch.randn(_PROBE_BYTES // 2, dtype=torch.bfloat16, device="cuda")
    square = data[: 8192**2].view(8192, 8192)
    peak = 2 * 8192**3 / min(seconds(lambda: square @ square) for _ in range(2))
    left, right = data.chunk(2)
    probes = [data.sum, data.view(torch.float32).amax, lambda: left.copy_(right)] * 2  # each moves all the bytes
    return Limits(_PROBE_BYTES / min(map(seconds, probes)), peak, peak)


class Meter:
    """Adds up the bytes and operations that the steps need at least, for a decoder of Llama's or Qwen's shape."""

    def __init__(self, config: dict[str, Any], precision: str) -> None:
        width, num_heads = config["hidden_size"], config["num_attention_heads"]
        head_dim = config.get("head_dim") or width // num_heads
        self.q_width, self.kv_width = num_heads * head_dim, (config.get("num_key_value_heads") or num_heads) * head_dim
        self.num_layers = config["num_hidden_layers"]
        self.num_experts = config.get("num_experts") or config.get("num_local_experts") or 1
        self.top_k = config.get("num_experts_per_tok") or 1
        self.attention_weights = 2 * width * (self.q_width + self.kv_width)
        self.expert_weights = 3 * width * (config.get("moe_intermediate_size") or config["intermediate_size"])
        self.head_weights = width * config["vocab_size"]
        self.weight_bytes, self.kv_bytes = _BITS.get(precision, 0) / 8, 4 if precision == "float32" else 2
        self.totals: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def step(self, engine: Engine) -> list[NewTokens]:
        """On a GPU, this counts the work that the step queues, and the time that it waits for the step before."""
        before = [(sequence, sequence.num_computed_tokens) for sequence in engine.scheduler.sequences.values()]
        start = time.perf_counter()
        news = engine.step()
        seconds = time.perf_counter() - start
        finished = {new.request_id for new in news if new.finish_reason}
        chunks, num_sampled, phase = [], 0, "decode"
        for sequence, first in before:
            is_finished = sequence.request.request_id in finished
            end = len(sequence.token_ids) - 1 if is_finished else sequence.num_computed_tokens
            if end > first:
                chunks.append((first, end))
                num_sampled += end >= sequence.num_prompt_tokens
                if end - first > 1 or end < sequence.num_prompt_tokens:
                    phase = "prefill"
        rows = sum(end - first for first, end in chunks)
        # If tokens chose their experts at random, this many would be read.
        num_read = self.num_experts * (1 - (1 - self.top_k / self.num_experts) ** rows)
        layer_weights = self.attention_weights * bool(rows) + num_read * self.expert_weights
        weights = self.num_layers * layer_weights + self.head_weights * bool(num_sampled)
        kv_values = 2 * self.num_layers * self.kv_width * sum(end for _, end in chunks)
        mlp_rows = (self.num_layers - 1) * rows + num_sampled  # the last MLP sees only the rows that are sampled
        products = self.num_layers * rows * self.attention_weights + mlp_rows * self.top_k * self.expert_weights
        pairs = sum((end - first) * (first + end + 1) // 2 for first, end in chunks)
        self.totals[phase].update(
            nanoseconds=round(1e9 * seconds),
            bytes=round(weights * self.weight_bytes + kv_values * self.kv_bytes),
            ops=2 * (products + num_sampled * self.head_weights),
            attention_ops=4 * self.num_layers * self.q_width * pairs,
        )
        return news

    def shares(self, limits: Limits) -> dict[str, dict[str, float]]:
        shares = {}
        for phase, total in self.totals.items():
            seconds = total["nanoseconds"] / 1e9
            at_peak = total["ops"] / limits.ops_per_second + total["attention_ops"] / limits.attention_ops_per_second
            shares[phase] = {
                "bandwidth": total["bytes"] / limits.bytes_per_second / seconds,
                "arithmetic": at_peak / seconds,
            }
        return shares
