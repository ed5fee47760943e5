"""`Ops` on the native core. An op that is not part of a recording is a program of one step."""

import logging
import mmap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from numbers import Real
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from whimbrel.core.errors import StartupError
from whimbrel.ops.cpu.memory import fresh_memory, populate
from whimbrel.ops.cpu.native import chosen_instruction_set, load_core
from whimbrel.ops.cpu.pack_file import Pack, attach_entries
from whimbrel.ops.cpu.packing import Entry, Packer
from whimbrel.ops.cpu.recording import Recording
from whimbrel.ops.cpu.self_check import check_kernels
from whimbrel.ops.interface import (
    LOGPROB_FLOOR,
    Activation,
    ClampedGate,
    Format,
    Handle,
    Matrix,
    Origin,
    SamplingRow,
    Scores,
    SigmoidRouting,
)
from whimbrel.ops.trace import Op, Operator, Trace, TracedTensor, Tracer
from whimbrel.system.machine import free_memory_bytes, usable_threads
from whimbrel.system.topology import has_several_nodes, thread_homes

logger = logging.getLogger(__name__)

# A quantized head has this many of its largest logits computed again from 16-bit rows.
_RESCORED_LOGITS = 64
# The first KV pages are touched at the start. A fresh page can cost as much as a fifth of the prefill that fills it,
# on a virtual machine whose host hands out memory on demand.
_TOUCHED_KV_TOKENS, _TOUCHED_KV_BYTES = 2048, 2**28
_MAX_INTEGER_HEAD_DIM = 1024
# So are the first slots of recurrent state, of which a prefill fills one every 64 tokens; but in the background.
_TOUCHED_STATE_SLOTS, _TOUCHED_STATE_BYTES = 24, 2**29
_NO_NORM: dict[str, Any] = {"norm_weight": None, "norm_bias": None, "eps": 0.0}


class LinearWeights(NamedTuple):
    matrix: Handle  # with its gate, if they are stored alike
    exact: Handle = None  # a quantized head's unrounded rows
    gate: Handle = None


class ExpertWeights(NamedTuple):
    gates: list[Handle]  # empty if they are part of `ups`, or if there are none
    ups: list[Handle]
    downs: list[Handle]
    inner_biases: TracedTensor | None = None  # these three as in `ClampedGate`
    down_biases: TracedTensor | None = None
    limit: float = 0.0


def _in_one_encoding(matrices: Sequence[Matrix]) -> Sequence[Matrix]:
    """One job runs all of a layer's experts, so they need one kernel. Each may order its inputs in its own way."""
    kinds = {
        (each.quantized.encoding, each.quantized.input_order is None) if each.quantized else each.float_type
        for each in matrices
    }
    if len(kinds) <= 1:
        return matrices
    logger.warning(f"{matrices[0].name} and the experts beside it differ in encoding, so all are held as float32.")
    return [replace(each, quantized=None, float_type="float32") for each in matrices]


def _fit_integer_pages(head_dim: int, latent_dim: int) -> bool:
    return not latent_dim and head_dim <= _MAX_INTEGER_HEAD_DIM


class CpuOps:
    device = "cpu"
    max_logit_rows = 64  # 512 rows of a large vocabulary would take half a gigabyte

    def __init__(
        self,
        num_threads: int | None = None,
        eager: bool = False,
        exact: bool = False,
        instruction_set: str | None = None,
        kv_cache_dtype: str = "auto",
    ) -> None:
        """`exact` keeps keys and values in float32: those of towers, and the cache's if its type is `auto`."""
        self.instruction_set = instruction_set or chosen_instruction_set()
        self.core = load_core(self.instruction_set)
        self.num_threads = num_threads or usable_threads()
        self.num_spare_rows = self.core.num_spare_rows
        self.pool = self.core.ThreadPool(self.num_threads)
        self.homes = thread_homes(self.num_threads) if instruction_set is None else []
        for thread, cpus in enumerate(self.homes):
            self.pool.keep_on(thread, sorted(cpus))
        self.eager = eager
        self.is_exact = exact
        self.kv_cache_dtype = kv_cache_dtype
        self.packer = Packer(self.core, self.pool)
        self.entries: dict[str, Entry] = {}
        self.packs: list[Pack] = []
        self.blocks_of: dict[Handle, np.ndarray] = {}  # the memory of pages and states, as [blocks, bytes]
        self.tracer = Tracer(self)
        self.num_kv_bytes_to_touch = _TOUCHED_KV_BYTES
        self.num_state_bytes_to_touch = _TOUCHED_STATE_BYTES
        self.toucher = ThreadPoolExecutor(1, "touch-states")
        if instruction_set is None:
            check_kernels(CpuOps(1, instruction_set=self.instruction_set, kv_cache_dtype=kv_cache_dtype))

    # Loading

    def load_linear(self, matrix: Matrix, precision: Format, gate: Matrix | None = None) -> Handle:
        if gate and precision == "stored" and gate.storage != matrix.storage:
            return LinearWeights(self._weight(matrix, precision), gate=self._weight(gate, precision))
        return LinearWeights(self._weight(matrix, precision, gate))

    def load_head(self, matrix: Matrix, precision: Format) -> Handle:
        exact = self.load_embedding(matrix, "bfloat16") if precision in ("int8", "int4") else None
        return LinearWeights(self._weight(matrix, precision), exact)

    def load_experts(
        self,
        gates: Sequence[Matrix],
        ups: Sequence[Matrix],
        downs: Sequence[Matrix],
        precision: Format,
        clamped: ClampedGate | None = None,
    ) -> Handle:
        def load(matrices: Sequence[Matrix]) -> list[Handle]:
            return [self._weight(matrix, precision) for matrix in matrices]

        if precision == "stored":
            gates, ups, downs = map(_in_one_encoding, (gates, ups, downs))
        if clamped:
            biases = self.upload(clamped.inner_biases), self.upload(clamped.down_biases)
            return ExpertWeights(load(gates), load(ups), load(downs), *biases, clamped.limit)
        are_unlike = any(gate.storage != up.storage for gate, up in zip(gates, ups, strict=False))
        if not gates or (precision == "stored" and are_unlike):
            return ExpertWeights(load(gates), load(ups), load(downs))
        gated = [self._weight(up, precision, gate) for gate, up in zip(gates, ups, strict=True)]
        return ExpertWeights([], gated, load(downs))

    def load_linear_by_head(self, matrices: Sequence[Matrix], precision: Format) -> Handle:
        if precision == "stored":
            matrices = _in_one_encoding(matrices)
        return [self._weight(matrix, precision) for matrix in matrices]

    def load_embedding(self, matrix: Matrix, precision: Format) -> Handle:
        if precision != "stored":
            return self._enter(self.packer.table(matrix, precision))
        if matrix.quantized and matrix.quantized.input_order is None:
            # In a product's layout, so that a tied head shares it.
            return self._enter(replace(self.packer.weight(matrix, precision), is_streamed=False))
        return self.load_embedding(matrix, cast(Format, matrix.float_type))

    def finish_loading(self, origin: Origin | None) -> None:
        entries, self.entries = list(self.entries.values()), {}  # if these are refused, later ones start afresh
        self.packs.append(attach_entries(entries, origin, self.homes if has_several_nodes() else ()))

    def free_memory_bytes(self, rehearse: Callable[[], None]) -> int:
        # The system counts a mapped file as free. If the weights cannot all stay in memory, KV still needs some.
        free = free_memory_bytes()
        return max(free - sum(pack.num_cached_bytes for pack in self.packs), free // 8)

    def kv_precision(self, head_dim: int, latent_dim: int = 0) -> Handle:
        """That of towers, and the cache's if its type is `auto`."""
        if self.is_exact:
            return self.core.Precision.float32
        is_integer = self.core.has_fast_halves and _fit_integer_pages(head_dim, latent_dim)
        return self.core.Precision["int16" if is_integer else "bfloat16"]

    def _pages(self, num_blocks: int, block_size: int, num_heads: int, head_dim: int, latent_dim: int) -> Handle:
        dtype = self.kv_cache_dtype
        if dtype.startswith("int") and not _fit_integer_pages(head_dim, latent_dim):
            reason = "latent cache, which is compressed already" if latent_dim else f"heads of {head_dim}"
            raise StartupError(f"--kv-cache-dtype {dtype} cannot hold this model's {reason}; leave the flag out.")
        precision = self.kv_precision(head_dim, latent_dim) if dtype == "auto" else self.core.Precision[dtype]
        return self.core.Pages(precision, num_blocks, block_size, num_heads, head_dim, latent_dim)

    def kv_bytes_per_token(self, num_heads: int, head_dim: int, latent_dim: int = 0) -> int:
        return self._pages(1, 16, num_heads, head_dim, latent_dim).num_bytes // 16

    def allocate_kv(
        self, num_blocks: int, block_size: int, num_heads: int, head_dim: int, latent_dim: int = 0
    ) -> Handle:
        pages = self._pages(num_blocks, block_size, num_heads, head_dim, latent_dim)
        memory = fresh_memory(pages.num_bytes)
        num_touched = min(
            pages.num_bytes,
            self.num_kv_bytes_to_touch,
            _TOUCHED_KV_TOKENS * self.kv_bytes_per_token(num_heads, head_dim, latent_dim),
        )
        memory[: num_touched : mmap.PAGESIZE] = 0
        self.num_kv_bytes_to_touch -= num_touched
        pages.attach(memory)
        self.blocks_of[pages] = memory.reshape(num_blocks, -1)
        return pages

    def allocate_state(self, num_slots: int, num_floats: int) -> Handle:
        states = self.core.States(num_slots, num_floats)
        memory = fresh_memory(states.num_bytes)
        touched = memory[: min(self.num_state_bytes_to_touch, _TOUCHED_STATE_SLOTS * 4 * num_floats)]
        self.num_state_bytes_to_touch -= len(touched)
        self.toucher.submit(populate, touched)
        states.attach(memory)
        self.blocks_of[states] = memory.reshape(num_slots, -1)
        return states

    def export_block(self, pools: Sequence[Handle], block: int) -> list[np.ndarray]:
        return [self.blocks_of[pool][block] for pool in pools]

    def import_block(self, pools: Sequence[Handle], block: int, content: np.ndarray) -> None:
        for part in self.export_block(pools, block):
            part[:], content = content[: len(part)], content[len(part) :]

    def _enter(self, entry: Entry) -> Handle:
        known = self.entries.setdefault(entry.name, entry)
        if entry.is_streamed:
            self.entries[entry.name] = replace(known, is_streamed=True)
        return known.handle

    def _weight(self, matrix: Matrix, precision: Format, gate: Matrix | None = None) -> Handle:
        return self._enter(self.packer.weight(matrix, precision, gate))

    # Running

    def upload(self, array: np.ndarray) -> TracedTensor:
        return TracedTensor(self, np.ascontiguousarray(array))

    def download(self, x: TracedTensor) -> np.ndarray:
        if x.array is None:
            raise TypeError("A tensor has no values while it is being recorded.")
        return x.array

    def record(self, function: Callable[..., TracedTensor]) -> Callable[..., TracedTensor]:
        recording: Recording | None = None

        def call(*inputs: TracedTensor | np.ndarray) -> TracedTensor:
            nonlocal recording
            if self.eager or self.tracer.is_tracing:
                return function(*(x if isinstance(x, TracedTensor) else self.upload(x) for x in inputs))
            recording = recording or Recording(self.core, self.tracer.trace(function, len(inputs)))
            arrays = [self.download(x) if isinstance(x, TracedTensor) else x for x in inputs]
            return TracedTensor(self, recording.replay(self.pool, arrays))

        return call

    def have_same_rows(self, x: TracedTensor, y: TracedTensor) -> bool:
        return x.row_origin is y.row_origin

    def call_host(self, function: Callable[[np.ndarray], np.ndarray], x: TracedTensor) -> TracedTensor:
        return self._op("call_host", x=x, function=function)

    def _op(self, name: str, rows_like: TracedTensor | None = None, **args: Any) -> TracedTensor:
        op = self.tracer.note(Op(name, kwargs=args), rows_like=rows_like)
        (out,) = op.outs
        if not self.tracer.is_tracing:
            out.array = Recording(self.core, Trace([], [op], out)).replay(self.pool, [])
        return out

    def _after_reading(self, handles: Sequence[Handle], y: TracedTensor) -> TracedTensor:
        """Weights past the memory budget are let go as soon as an op has read them."""
        pack = next((pack for pack in self.packs if not pack.offloaded.isdisjoint(handles)), None)
        if pack is None:
            return y

        def let_go(rows: np.ndarray) -> np.ndarray:
            pack.let_go()
            return rows

        return self.call_host(let_go, y)

    # Products

    def linear(
        self, x: TracedTensor, weight: Handle, bias: TracedTensor | None = None, activation: Activation | None = None
    ) -> TracedTensor:
        if weight.gate is not None:
            gate_bias, bias = (None, None) if bias is None else self.split(bias, [weight.gate.num_outputs] * 2)
            gates = self.linear(x, LinearWeights(weight.gate), gate_bias, activation)
            return gates * self.linear(x, LinearWeights(weight.matrix), bias)
        kind = self.core.Activation[activation or "none"]
        y = self._op("linear", x=x, weight=weight.matrix, bias=bias, activation=kind, **_NO_NORM, residual=None)
        if weight.exact is not None:
            y = self._op("rescore", logits=y, x=x, exact=weight.exact, count=_RESCORED_LOGITS)
        return self._after_reading(weight, y)

    def linear_by_head(self, x: TracedTensor, weights: Handle) -> TracedTensor:
        return self._after_reading(weights, self._op("linear_by_head", x=x, weights=weights))

    def route(self, logits: TracedTensor, top_k: int, renormalize: bool) -> tuple[TracedTensor, TracedTensor]:
        ids = self._op("top_ids", logits=logits, count=top_k)
        return ids, self._op("softmax_shares", logits=logits, ids=ids, renormalize=renormalize)

    def route_by_sigmoid(
        self, logits: TracedTensor, bias: TracedTensor, routing: SigmoidRouting
    ) -> tuple[TracedTensor, TracedTensor]:
        top_k, renormalize, scale, num_groups, top_groups, eps = routing
        ids = self._op("sigmoid_ids", logits=logits, bias=bias, count=top_k, groups=num_groups, top_groups=top_groups)
        return ids, self._op("sigmoid_shares", logits=logits, ids=ids, renormalize=renormalize, eps=eps, scale=scale)

    def experts(
        self, x: TracedTensor, ids: TracedTensor, shares: TracedTensor, weights: Handle, activation: Activation
    ) -> TracedTensor:
        kind = self.core.Activation[activation]
        matrices = {"gates": weights.gates, "ups": weights.ups, "downs": weights.downs}
        clamp = {"inner_biases": weights.inner_biases, "down_biases": weights.down_biases, "limit": weights.limit}
        y = self._op("experts", x=x, ids=ids, shares=shares, **matrices, activation=kind, **clamp)
        return self._after_reading(weights.downs, y)

    # Rows and columns

    def embed(self, ids: TracedTensor, table: Handle) -> TracedTensor:
        name = "embed" if isinstance(table, self.core.Table) else "embed_grouped"
        return self._after_reading([table], self._op(name, ids=ids, table=table))

    def take_rows(self, x: TracedTensor, indices: TracedTensor) -> TracedTensor:
        return self._op("take_rows", rows_like=indices, x=x, indices=indices)

    def put_rows(self, x: TracedTensor, indices: TracedTensor, rows: TracedTensor) -> TracedTensor:
        return self._op("put_rows", x=x, indices=indices, rows=rows)

    def split(self, x: TracedTensor, widths: Sequence[int]) -> list[TracedTensor]:
        return [
            self._op("columns", x=x, start=end - width, width=width)
            for end, width in zip(accumulate(widths), widths, strict=True)
        ]

    def join(self, parts: Sequence[TracedTensor]) -> TracedTensor:
        return reduce(lambda left, right: self._op("join", left=left, right=right), parts)

    def reshape(self, x: TracedTensor, width: int) -> TracedTensor:
        return self._op("reshape", x=x, width=width)

    # Element by element

    def combine(self, op: Operator, left: TracedTensor, right: TracedTensor | float) -> TracedTensor:
        if isinstance(right, Real):
            right = self.upload(np.full((1, 1), right, np.float32))
        if not isinstance(right, TracedTensor):
            raise TypeError(
                f"A tensor can meet a number or another tensor of its backend, not a {type(right).__name__}."
            )
        return self._op(op, left=left, right=right)

    def activate(self, x: TracedTensor, activation: Activation) -> TracedTensor:
        return self._op("activate", x=x, activation=self.core.Activation[activation])

    def clamp(self, x: TracedTensor, lowest: float, highest: float) -> TracedTensor:
        return self._op("clamp", x=x, lowest=lowest, highest=highest)

    def rms_norm(self, x: TracedTensor, weight: TracedTensor, eps: float) -> TracedTensor:
        return self._op("norm", x=x, norm_weight=weight, norm_bias=None, eps=eps)

    def layer_norm(self, x: TracedTensor, weight: TracedTensor, bias: TracedTensor, eps: float) -> TracedTensor:
        return self._op("norm", x=x, norm_weight=weight, norm_bias=bias, eps=eps)

    # Attention

    def rotation(self, positions: TracedTensor, frequencies: TracedTensor, scale: float = 1.0) -> TracedTensor:
        return self._op("rotation", positions=positions, frequencies=frequencies, scale=scale)

    def rotate(self, x: TracedTensor, rotation: TracedTensor, pair_distance: int, head_dim: int = 0) -> TracedTensor:
        return self._op("rotate", x=x, rotation=rotation, pair_distance=pair_distance, head_dim=head_dim, **_NO_NORM)

    def write_kv(self, pages: Handle, keys: TracedTensor, values: TracedTensor | None, slots: TracedTensor) -> None:
        self._op("write_kv", pages=pages, keys=keys, values=values, slots=slots)

    def paged_attention(
        self,
        queries: TracedTensor,
        pages: Handle,
        table: TracedTensor,
        key_ranges: TracedTensor,
        scale: float,
        sinks: TracedTensor | None = None,
        soft_cap: float = 0.0,
    ) -> TracedTensor:
        return self._op(
            "paged_attention",
            queries=queries,
            pages=pages,
            table=table,
            key_ranges=key_ranges,
            scale=scale,
            sinks=sinks,
            soft_cap=soft_cap,
        )

    def attention(
        self,
        queries: TracedTensor,
        keys: TracedTensor,
        values: TracedTensor,
        ranges: TracedTensor,
        head_dim: int,
        scale: float,
    ) -> TracedTensor:
        return self._op(
            "attention",
            queries=queries,
            keys=keys,
            values=values,
            ranges=ranges,
            head_dim=head_dim,
            scale=scale,
            precision=self.kv_precision(head_dim),
        )

    # Recurrent layers

    def convolve(
        self,
        x: TracedTensor,
        weight: TracedTensor,
        bias: TracedTensor | None,
        activation: Literal["silu"] | None,
        states: Handle,
        links: TracedTensor,
    ) -> TracedTensor:
        kind = self.core.Activation[activation or "none"]
        return self._op("convolve", x=x, weight=weight, bias=bias, activation=kind, states=states, links=links)

    def delta_rule(
        self,
        queries: TracedTensor,
        keys: TracedTensor,
        values: TracedTensor,
        steps: TracedTensor,
        strengths: TracedTensor | None,
        constants: TracedTensor,
        key_dim: int,
        states: Handle,
        links: TracedTensor,
    ) -> TracedTensor:
        operands = {"queries": queries, "keys": keys, "values": values, "steps": steps, "strengths": strengths}
        return self._op("scan", None, **operands, constants=constants, key_dim=key_dim, states=states, links=links)

    def selective_scan(
        self,
        queries: TracedTensor,
        keys: TracedTensor,
        values: TracedTensor,
        steps: TracedTensor,
        constants: TracedTensor,
        key_dim: int,
        states: Handle,
        links: TracedTensor,
    ) -> TracedTensor:
        return self.delta_rule(queries, keys, values, steps, None, constants, key_dim, states, links)

    # Choosing tokens

    def sample(self, logits: TracedTensor, rows: Sequence[int], draws: Sequence[SamplingRow]) -> list[int]:
        return self.pool.sample(logits.array, rows, draws)

    def score(self, logits: TracedTensor, rows: Sequence[int], token_ids: Sequence[int], num_top: int) -> Scores:
        ids = np.zeros((len(rows), 1 + num_top), np.int32)
        ids[:, 0] = token_ids
        logprobs = self.pool.score(logits.array, rows, ids, LOGPROB_FLOOR)
        return Scores(logprobs[:, 0], ids[:, 1:], logprobs[:, 1:])
