"""`Ops` on a GPU. Products, norms and KV pages have the model's float type; what is uploaded stays float32."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from whimbrel.checkpoints.matrix import Matrix
from whimbrel.core.errors import WorkerError
from whimbrel.core.settings import EngineSettings
from whimbrel.ops.cuda import driver, sampler
from whimbrel.ops.cuda.device import Device, explaining_shortage
from whimbrel.ops.cuda.graphs import Graphs, bucket_sizes
from whimbrel.ops.cuda.kernels import attention, codes, experts, norms, products, recurrent, rotary
from whimbrel.ops.cuda.kernels.experts import Clamp
from whimbrel.ops.cuda.kernels.rows import finish, put_rows, take_rows
from whimbrel.ops.cuda.recording import Recording, launch
from whimbrel.ops.cuda.weights import Weight, are_alike, choose_offloaded
from whimbrel.ops.interface import (
    Activation,
    ClampedGate,
    Format,
    Handle,
    Origin,
    QueuedTokens,
    SamplingRow,
    Scores,
    SigmoidRouting,
)
from whimbrel.ops.trace import Op, Operator, TracedTensor, Tracer

_OPERATORS = {"add": operator.add, "multiply": operator.mul}
# The driver keeps graphs and kernels in memory that torch does not count. This allowance is not measured.
GRAPH_OVERHEAD_BYTES = 2**28

_while_running = explaining_shortage(
    "in a step",
    "Lower --gpu-memory-utilization, --kv-cache-memory or --max-num-batched-tokens, or send smaller media.",
    WorkerError,
)


def _block_parts(pools: Sequence[Handle], block: int) -> list[torch.Tensor]:
    """Views of a block's bytes. Every tensor of a layer's pages has a row a token."""
    parts = []
    for pool in pools:
        if isinstance(pool, rotary.Pages):
            tokens = slice(block * pool.block_size, (block + 1) * pool.block_size)
            parts += [each[tokens] for each in pool if isinstance(each, torch.Tensor)]
        else:
            parts.append(pool[block])
    return [part.view(-1).view(torch.uint8) for part in parts]


class CudaOps:
    device = "cuda"
    num_threads = 1
    num_spare_rows = 16  # the smallest tile of a product
    max_logit_rows = 512

    def __init__(self, gpu: Device, settings: EngineSettings) -> None:
        self.gpu, self.settings, self.instruction_set = gpu, settings, gpu.architecture
        self.deterministic, self.uses_graphs = settings.deterministic, not settings.enforce_eager
        self._dtype = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
        self._unloaded: dict[tuple[Any, ...], Weight] = {}
        self._has_model = False
        self._tracer = Tracer(self)

    @property
    def dtype(self) -> torch.dtype:
        """Under `auto`, the first weight to be named settles it."""
        self._dtype = self._dtype or torch.bfloat16
        return self._dtype

    # Loading

    def load_linear(self, matrix: Matrix, precision: Format, gate: Matrix | None = None) -> Handle:
        if gate:
            return self._enter_gated([gate], [matrix], precision), True
        return [self._enter([matrix], precision)], False

    def load_head(self, matrix: Matrix, precision: Format) -> Handle:
        return self.load_linear(matrix, "int8" if precision == "int4" else precision)

    def load_experts(
        self,
        gates: Sequence[Matrix],
        ups: Sequence[Matrix],
        downs: Sequence[Matrix],
        precision: Format,
        clamped: ClampedGate | None = None,
    ) -> Handle:
        inner = self._enter_gated(gates, ups, precision) if gates else [self._enter(ups, precision, len(ups))]
        clamp = None
        if clamped:
            clamp = Clamp(clamped.limit, self.gpu.send(clamped.inner_biases), self.gpu.send(clamped.down_biases))
        return inner, self._enter(downs, precision, len(downs)), clamp

    def load_linear_by_head(self, matrices: Sequence[Matrix], precision: Format) -> Handle:
        return self._enter(matrices, precision, len(matrices))

    def load_embedding(self, matrix: Matrix, precision: Format) -> Handle:
        weight = self._enter([matrix], precision)
        weight.is_table = True
        return weight

    def _enter_gated(self, gates: Sequence[Matrix], ups: Sequence[Matrix], precision: Format) -> list[Weight]:
        """One weight for both, unless their checkpoint quantized them differently."""
        if precision == "stored" and not are_alike([*gates, *ups]):
            return [self._enter(matrices, precision, len(matrices)) for matrices in (gates, ups)]
        pairs = [matrix for pair in zip(gates, ups, strict=True) for matrix in pair]
        return [self._enter(pairs, precision, len(gates))]

    def _enter(self, sources: Sequence[Matrix], precision: Format, num_matrices: int = 1) -> Weight:
        if precision == "float16":
            self._dtype = self._dtype or torch.float16
        weight = Weight.plan(sources, self.dtype, precision, num_matrices)
        identities = [(source.name, source.num_outputs, source.num_inputs) for source in sources]
        key = (weight.coding, weight.keeps_codes, num_matrices, *identities)
        return self._unloaded.setdefault(key, weight)  # a tied head is its embedding

    def finish_loading(self, origin: Origin | None) -> None:
        weights, self._unloaded = list(self._unloaded.values()), {}
        offloaded = set()
        if not self._has_model:  # what comes later, an adapter, is small
            free_bytes, may_offload = self.gpu.free_bytes(), self.settings.max_gpu_memory is not None
            if may_offload:  # an eighth is kept for a step's work, and another for KV pages unless their size is given
                free_bytes -= free_bytes // 8 + (self.settings.kv_cache_memory or free_bytes // 8)
            offloaded = choose_offloaded(weights, free_bytes, may_offload)
            self._has_model = True
        self.uses_graphs &= not offloaded  # copies take far longer than launches, and experts are fetched by choice
        with explaining_shortage("for weights", "Free some, or use --quantization or --max-gpu-memory."):
            for weight in weights:
                weight.load(self.gpu, weight in offloaded)

    def free_memory_bytes(self, rehearse: Callable[[], None]) -> int:
        uses_graphs, self.uses_graphs = self.uses_graphs, False  # they would be tied to the rehearsal's pages
        try:
            step_bytes = self.gpu.peak_bytes(rehearse)
        finally:
            self.uses_graphs = uses_graphs
        graph_bytes = step_bytes + GRAPH_OVERHEAD_BYTES if uses_graphs else 0  # graphs keep their own working memory
        return max(self.gpu.free_bytes() - step_bytes - graph_bytes, 0)

    def kv_bytes_per_token(self, num_heads: int, head_dim: int, latent_dim: int = 0) -> int:
        return (1 if latent_dim else 2) * num_heads * head_dim * self.dtype.itemsize

    def allocate_kv(
        self, num_blocks: int, block_size: int, num_heads: int, head_dim: int, latent_dim: int = 0
    ) -> Handle:
        with explaining_shortage("for the KV cache", "Lower --kv-cache-memory or --gpu-memory-utilization."):
            shape = (1 if latent_dim else 2, num_blocks * block_size, num_heads * head_dim)
            memory = torch.zeros(shape, dtype=self.dtype, device=self.gpu.device)
        return rotary.Pages(memory[0], None if latent_dim else memory[1], block_size, head_dim, latent_dim)

    def allocate_state(self, num_slots: int, num_floats: int) -> Handle:
        with explaining_shortage("for recurrent states", "Lower --kv-cache-memory or --gpu-memory-utilization."):
            return torch.zeros((num_slots, num_floats), dtype=torch.float32, device=self.gpu.device)

    def export_block(self, pools: Sequence[Handle], block: int) -> list[np.ndarray]:
        return [torch.cat(_block_parts(pools, block)).cpu().numpy()]

    def import_block(self, pools: Sequence[Handle], block: int, content: np.ndarray) -> None:
        parts = _block_parts(pools, block)
        for part, piece in zip(parts, self.gpu.send(content).split([len(part) for part in parts]), strict=True):
            part.copy_(piece)

    # Running

    @_while_running
    def upload(self, array: np.ndarray) -> TracedTensor:
        return TracedTensor(self, self.gpu.send(array))

    @_while_running
    def download(self, x: TracedTensor) -> np.ndarray:
        if x.array is None:
            raise TypeError("A tensor has no values while it is being recorded.")
        return (x.array.float() if x.array.is_floating_point() else x.array).cpu().numpy()

    def record(self, function: Callable[..., TracedTensor]) -> Callable[..., TracedTensor]:
        recording: Recording | None = None
        graphs: Graphs | None = None

        @_while_running
        def call(*inputs: Any) -> TracedTensor:
            nonlocal recording, graphs
            if self._tracer.is_tracing:
                return function(*(x if isinstance(x, TracedTensor) else self.upload(x) for x in inputs))
            arrays = [x.array if isinstance(x, TracedTensor) else x for x in inputs]
            if recording is None:
                recording = self._record(function, len(inputs))
                graphs = self._graphs_for(recording, arrays)
            result = graphs.run(arrays) if graphs else None
            if result is None:
                result = recording.run([x if isinstance(x, Tensor) else self.gpu.send(x) for x in arrays])
            return TracedTensor(self, result)

        return call

    def have_same_rows(self, x: TracedTensor, y: TracedTensor) -> bool:
        return x.row_origin is y.row_origin

    def call_host(self, function: Callable[[Tensor], Tensor], x: TracedTensor) -> TracedTensor:
        return self._op(_call_host, x, function)

    def _record(self, function: Callable[..., TracedTensor], num_inputs: int) -> Recording:
        return Recording(self._tracer.trace(function, num_inputs))

    def _graphs_for(self, recording: Recording, examples: Sequence[np.ndarray | Tensor]) -> Graphs | None:
        """The first step is the warm-up's, and has all its sizes captured at once. Later ones come with adapters."""
        if not (self.uses_graphs and (tables := _tables_of_step(recording))):
            return None
        max_rows = self.settings.max_num_batched_tokens or driver.default_step_tokens(self.settings.max_gpu_memory)
        graphs = Graphs(self.gpu, recording, examples, tables, bucket_sizes(max_rows))
        if not self.gpu.graphs:
            graphs.compile_larger_steps(max_rows)
            graphs.capture_all()
        return graphs

    def _op(self, function: Callable[..., Any], *args: Any, rows_like: int = 0) -> TracedTensor:
        return self._op_with(1, function, *args, rows_like=rows_like)[0]

    @_while_running
    def _op_with(
        self, num_outs: int, function: Callable[..., Any], *args: Any, rows_like: int = 0
    ) -> list[TracedTensor]:
        op = self._tracer.note(Op(function, args), num_outs, args[rows_like])
        if not self._tracer.is_tracing:
            for out, tensor in zip(op.outs, launch(op, {}), strict=True):
                out.array = tensor
        return list(op.outs)

    # Products

    def linear(
        self, x: TracedTensor, weight: Handle, bias: TracedTensor | None = None, activation: Activation | None = None
    ) -> TracedTensor:
        return self._op(self._linear, x, *weight, bias, activation)

    def _linear(
        self, x: Tensor, parts: list[Weight], is_gated: bool, bias: Tensor | None, activation: Activation | None
    ) -> Tensor:
        y = products.multiply_parts(x.to(self.dtype), [part.on_gpu() for part in parts], self.deterministic)
        return finish(y, bias, activation, is_gated)

    def linear_by_head(self, x: TracedTensor, weights: Handle) -> TracedTensor:
        return self._op(self._linear_by_head, x, weights)

    def _linear_by_head(self, x: Tensor, weights: Weight) -> Tensor:
        matrices = weights.on_gpu()
        return products.multiply_by_head(x.to(self.dtype), matrices, weights.num_matrices, self.deterministic)

    def route(self, logits: TracedTensor, top_k: int, renormalize: bool) -> tuple[TracedTensor, TracedTensor]:
        ids, shares = self._op_with(2, experts.route, logits, top_k, renormalize)
        return ids, shares

    def route_by_sigmoid(
        self, logits: TracedTensor, bias: TracedTensor, routing: SigmoidRouting
    ) -> tuple[TracedTensor, TracedTensor]:
        ids, shares = self._op_with(2, experts.route_by_sigmoid, logits, bias, routing)
        return ids, shares

    def experts(
        self, x: TracedTensor, ids: TracedTensor, shares: TracedTensor, weights: Handle, activation: Activation
    ) -> TracedTensor:
        return self._op(self._experts, x, ids, shares, *weights, activation)

    def _experts(
        self,
        x: Tensor,
        ids: Tensor,
        shares: Tensor,
        gate_up: list[Weight],
        down: Weight,
        clamp: Clamp | None,
        activation: Activation,
    ) -> Tensor:
        parts = [part.on_gpu(ids) for part in gate_up]
        x, downs = x.to(self.dtype), down.on_gpu(ids)
        return experts.experts(x, ids, shares, parts, downs, activation, self.deterministic, clamp)

    # Rows and columns

    def embed(self, ids: TracedTensor, table: Handle) -> TracedTensor:
        return self._op(_embed, ids, table)

    def take_rows(self, x: TracedTensor, indices: TracedTensor) -> TracedTensor:
        return self._op(take_rows, x, indices, rows_like=1)

    def put_rows(self, x: TracedTensor, indices: TracedTensor, rows: TracedTensor) -> TracedTensor:
        return self._op(put_rows, x, indices, rows)

    def split(self, x: TracedTensor, widths: Sequence[int]) -> list[TracedTensor]:
        return self._op_with(len(widths), torch.split, x, list(widths), 1)

    def join(self, parts: Sequence[TracedTensor]) -> TracedTensor:
        return self._op(lambda *tensors: torch.cat(tensors, dim=1), *parts)

    def reshape(self, x: TracedTensor, width: int) -> TracedTensor:
        return self._op(lambda x: x.contiguous().view(x.numel() // width, width), x)

    # Element by element

    def combine(self, op: Operator, left: TracedTensor, right: TracedTensor | float) -> TracedTensor:
        return self._op(_OPERATORS[op], left, right if isinstance(right, TracedTensor) else float(right))

    def activate(self, x: TracedTensor, activation: Activation) -> TracedTensor:
        return self._op(finish, x, None, activation)

    def clamp(self, x: TracedTensor, lowest: float, highest: float) -> TracedTensor:
        return self._op(_clamp, x, float(lowest), float(highest))

    def rms_norm(self, x: TracedTensor, weight: TracedTensor, eps: float) -> TracedTensor:
        return self._op(norms.norm, x, weight, None, eps, self.dtype)

    def layer_norm(self, x: TracedTensor, weight: TracedTensor, bias: TracedTensor, eps: float) -> TracedTensor:
        return self._op(norms.norm, x, weight, bias, eps, self.dtype)

    # Attention

    def rotation(self, positions: TracedTensor, frequencies: TracedTensor, scale: float = 1.0) -> TracedTensor:
        return self._op(rotary.rotation, positions, frequencies, float(scale))

    def rotate(self, x: TracedTensor, rotation: TracedTensor, pair_distance: int, head_dim: int = 0) -> TracedTensor:
        return self._op(rotary.rotate, x, rotation, int(pair_distance), int(head_dim))

    def write_kv(self, pages: Handle, keys: TracedTensor, values: TracedTensor | None, slots: TracedTensor) -> None:
        self._op_with(0, rotary.write_kv, pages, values, slots, keys, rows_like=2)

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
        options = float(scale), self.deterministic, sinks, float(soft_cap)
        return self._op(attention.paged_attention, queries, pages, table, key_ranges, *options)

    def attention(
        self,
        queries: TracedTensor,
        keys: TracedTensor,
        values: TracedTensor,
        ranges: TracedTensor,
        head_dim: int,
        scale: float,
    ) -> TracedTensor:
        return self._op(attention.attention, queries, keys, values, ranges, int(head_dim), float(scale), self.dtype)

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
        return self._op(recurrent.convolve, x, weight, bias, activation, states, links)

    def delta_rule(
        self,
        queries: TracedTensor,
        keys: TracedTensor,
        values: TracedTensor,
        steps: TracedTensor,
        strengths: TracedTensor,
        constants: TracedTensor,
        key_dim: int,
        states: Handle,
        links: TracedTensor,
    ) -> TracedTensor:
        return self._op(recurrent.scan, queries, keys, values, steps, strengths, constants, key_dim, states, links)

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
        return self._op(recurrent.scan, queries, keys, values, steps, None, constants, key_dim, states, links)

    # Choosing tokens

    def sample(self, logits: TracedTensor, rows: Sequence[int], draws: Sequence[SamplingRow]) -> list[int]:
        return self.queue_sample(logits, rows, draws).wait()

    @_while_running
    def queue_sample(self, logits: TracedTensor, rows: Sequence[int], draws: Sequence[SamplingRow]) -> QueuedTokens:
        ids = sampler.sample(self.gpu, logits.array, rows, draws)
        wait = self.gpu.receive(ids.view(-1))
        return QueuedTokens(TracedTensor(self, ids), lambda: wait().tolist())

    @_while_running
    def score(self, logits: TracedTensor, rows: Sequence[int], token_ids: Sequence[int], num_top: int) -> Scores:
        ids, logprobs = (x.cpu().numpy() for x in sampler.score(self.gpu, logits.array, rows, token_ids, num_top))
        return Scores(logprobs[:, 0], ids[:, 1:], logprobs[:, 1:])


def _embed(ids: Tensor, weight: Weight) -> Tensor:
    table = weight.on_gpu()
    return codes.look_up(table, ids, weight.dtype) if table.coding else take_rows(table.values, ids)


def _call_host(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    return function(x.contiguous())


def _clamp(x: Tensor, lowest: float, highest: float) -> Tensor:
    largest = torch.finfo(x.dtype).max  # torch refuses a bound that the type cannot hold
    return x.clamp(max(lowest, -largest), min(highest, largest))


def _tables_of_step(recording: Recording) -> set[int]:
    """Which inputs are block tables. There are none in what is no decoder's step, or cannot be a graph."""
    tables = {op.args[2] for op in recording.ops if op.function is attention.paged_attention}
    if recording.result_origin is None or any(op.function is _call_host for op in recording.ops):
        return set()
    return {index for index, rows in enumerate(recording.inputs) if rows in tables}
