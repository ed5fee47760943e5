"""Every op in plain float32 torch: the meaning that the kernels are tested against. It runs only when asked for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from whimbrel.core.errors import StartupError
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
from whimbrel.system.machine import free_memory_bytes

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


class Pages(NamedTuple):
    keys: Tensor  # [blocks, block_size, heads, head_dim]
    values: Tensor  # of latent pages, a view of the keys


class ReferenceOps:
    device = "reference"
    instruction_set = "torch"
    num_threads = torch.get_num_threads()
    num_spare_rows = 8
    max_logit_rows = 64

    def load_linear(self, matrix: Matrix, precision: Format, gate: Matrix | None = None) -> Handle:
        return self.load_embedding(matrix, precision), gate and self.load_embedding(gate, precision)

    def load_head(self, matrix: Matrix, precision: Format) -> Handle:
        return self.load_linear(matrix, precision)

    def load_experts(
        self,
        gates: Sequence[Matrix],
        ups: Sequence[Matrix],
        downs: Sequence[Matrix],
        precision: Format,
        clamped: ClampedGate | None = None,
    ) -> Handle:
        experts = [
            (self.load_linear(up, precision, gates[index] if gates else None), self.load_linear(down, precision))
            for index, (up, down) in enumerate(zip(ups, downs, strict=True))
        ]
        return experts, clamped

    def load_linear_by_head(self, matrices: Sequence[Matrix], precision: Format) -> Handle:
        return torch.stack([self.load_embedding(matrix, precision) for matrix in matrices])

    def load_embedding(self, matrix: Matrix, precision: Format) -> Handle:
        if precision in ("int8", "int4"):
            raise StartupError("--device reference does not quantize; leave out --quantization.")
        return torch.from_numpy(matrix.read(0, matrix.num_outputs).astype(np.float32))

    def finish_loading(self, origin: Origin | None) -> None:
        """Nothing is left to do: each matrix was read when it was named."""

    def free_memory_bytes(self, rehearse: Callable[[], None]) -> int:
        return free_memory_bytes()

    def kv_bytes_per_token(self, num_heads: int, head_dim: int, latent_dim: int = 0) -> int:
        return (1 if latent_dim else 2) * num_heads * head_dim * 4

    def allocate_kv(
        self, num_blocks: int, block_size: int, num_heads: int, head_dim: int, latent_dim: int = 0
    ) -> Handle:
        keys = torch.empty(num_blocks, block_size, num_heads, head_dim)
        return Pages(keys, keys[..., :latent_dim] if latent_dim else torch.empty_like(keys))

    def allocate_state(self, num_slots: int, num_floats: int) -> Handle:
        return torch.empty(num_slots, num_floats)

    def export_block(self, pools: Sequence[Handle], block: int) -> list[np.ndarray]:
        members = [each for pool in pools for each in (pool if isinstance(pool, tuple) else [pool])]
        # Latent values are a part of their keys.
        return [each[block].view(-1).view(torch.uint8).numpy() for each in members if each.is_contiguous()]

    def import_block(self, pools: Sequence[Handle], block: int, content: np.ndarray) -> None:
        for part in self.export_block(pools, block):
            part[:], content = content[: len(part)], content[len(part) :]

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(array))

    def download(self, x: Tensor) -> np.ndarray:
        return x.numpy()

    def record(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *inputs: function(*(self.upload(x) if isinstance(x, np.ndarray) else x for x in inputs))

    def have_same_rows(self, x: Tensor, y: Tensor) -> bool:
        return len(x) == len(y)  # nothing is replayed, so only this step counts

    def call_host(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return function(x)

    def linear(
        self, x: Tensor, weight: Handle, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Tensor:
        matrix, gate = weight
        y = x @ (matrix if gate is None else torch.cat([gate, matrix])).T
        y = y if bias is None else y + bias
        if activation is None:
            return y
        return (
            self.activate(y, activation)
            if gate is None
            else self.activate(y[:, : len(gate)], activation) * y[:, len(gate) :]
        )

    def linear_by_head(self, x: Tensor, weights: Handle) -> Tensor:
        return torch.einsum("rhi,hoi->rho", x.unflatten(1, (len(weights), -1)), weights).flatten(1)

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        shares, ids = logits.softmax(-1).topk(top_k)
        return ids.int(), shares / shares.sum(-1, keepdim=True) if renormalize else shares

    def route_by_sigmoid(self, logits: Tensor, bias: Tensor, routing: SigmoidRouting) -> tuple[Tensor, Tensor]:
        groups = (logits.sigmoid() + bias).unflatten(1, (routing.num_groups, -1))
        best_groups = groups.topk(min(2, groups.shape[2])).values.sum(-1).topk(routing.top_groups).indices
        is_kept = torch.zeros(groups.shape[:2], dtype=torch.bool).scatter(1, best_groups, True)
        ids = groups.masked_fill(~is_kept[..., None], -torch.inf).flatten(1).topk(routing.top_k).indices
        shares = logits.sigmoid().gather(1, ids)
        if routing.renormalize:
            shares = shares / (shares.sum(-1, keepdim=True) + routing.eps)
        return ids.int(), shares * routing.scale

    def experts(self, x: Tensor, ids: Tensor, shares: Tensor, weights: Handle, activation: Activation) -> Tensor:
        experts, clamped = weights
        y = torch.zeros(len(x), len(experts[0][1][0]))
        for expert in ids.unique().tolist():
            rows, ranks = torch.where(ids == expert)
            up, down = experts[expert]
            if clamped:
                gates, ups = self.linear(x[rows], up, self.upload(clamped.inner_biases[expert])).chunk(2, dim=1)
                gates, ups = gates.clamp(max=clamped.limit), ups.clamp(-clamped.limit, clamped.limit)
                inner = self.activate(gates, activation) * (ups + 1)
                result = self.linear(inner, down, self.upload(clamped.down_biases[expert]))
            else:
                result = self.linear(self.linear(x[rows], up, None, activation), down)
            y[rows] += shares[rows, ranks, None] * result
        return y

    def embed(self, ids: Tensor, table: Handle) -> Tensor:
        return table[ids[:, 0]]

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return torch.where(indices[..., None] >= 0, x[indices], 0).flatten(1)

    def put_rows(self, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
        return x.index_copy(0, indices[:, 0].long(), rows)

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        return list(x.split(list(widths), dim=1))

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def reshape(self, x: Tensor, width: int) -> Tensor:
        return x.reshape(x.numel() // width, width)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return ACTIVATIONS[activation](x)

    def clamp(self, x: Tensor, lowest: float, highest: float) -> Tensor:
        return x.clamp(lowest, highest)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        runs = x.unflatten(1, (-1, weight.shape[1]))
        return (runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps) * weight).flatten(1)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        runs = x.unflatten(1, (-1, weight.shape[1]))
        return functional.layer_norm(runs, weight.shape[1:], weight[0], bias[0], eps).flatten(1)

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Tensor:
        angles = (positions[:, :, None].float() * frequencies).sum(1)
        return scale * torch.cat([angles.cos(), angles.sin()], dim=1)

    def rotate(self, x: Tensor, rotation: Tensor, pair_distance: int, head_dim: int = 0) -> Tensor:
        cos, sin = rotation[:, None].chunk(2, dim=-1)
        rotary_dim = cos.shape[-1]
        heads, still = x.unflatten(1, (-1, head_dim or rotary_dim)).tensor_split([rotary_dim], dim=2)
        first, second = heads.unflatten(2, (-1, 2, pair_distance)).unbind(3)
        turned = heads * cos + torch.stack([-second, first], dim=3).flatten(2) * sin
        return torch.cat([turned, still], dim=2).flatten(1)

    def write_kv(self, pages: Handle, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        for stored, new in zip(pages, (keys, values), strict=True):
            if new is not None:
                stored.flatten(0, 1)[slots[:, 0]] = new.unflatten(1, stored.shape[2:])

    def paged_attention(
        self,
        queries: Tensor,
        pages: Handle,
        table: Tensor,
        key_ranges: Tensor,
        scale: float,
        sinks: Tensor | None = None,
        soft_cap: float = 0.0,
    ) -> Tensor:
        block_size, head_dim = pages.keys.shape[1], pages.keys.shape[3]
        out = torch.zeros(len(queries), queries.shape[1] // head_dim * pages.values.shape[3])
        for offset in key_ranges[:, 0].unique().tolist():
            rows = key_ranges[:, 0] == offset
            first = int(key_ranges[rows, 1].min())
            tokens = torch.arange(first, int(key_ranges[rows, 2].max()))
            keys, values = (each[table[offset + tokens // block_size, 0], tokens % block_size] for each in pages)
            out[rows] = _attend(queries[rows], keys, values, key_ranges[rows, 1:] - first, scale, sinks, soft_cap)
        return out

    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, ranges: Tensor, head_dim: int, scale: float
    ) -> Tensor:
        return _attend(queries, keys.unflatten(1, (-1, head_dim)), values.unflatten(1, (-1, head_dim)), ranges, scale)

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: Literal["silu"] | None,
        states: Handle,
        links: Tensor,
    ) -> Tensor:
        def advance(row: int, tail: Tensor) -> tuple[Tensor, Tensor]:
            window = torch.cat([tail, x[row, None]])
            return (window * weight).sum(0), window[1:]

        y = _row_by_row(advance, (len(weight) - 1, x.shape[1]), states, links)
        y = y if bias is None else y + bias
        return self.activate(y, activation) if activation else y

    def delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        steps: Tensor,
        strengths: Tensor,
        constants: Tensor,
        key_dim: int,
        states: Handle,
        links: Tensor,
    ) -> Tensor:
        q, k, v = _by_head(queries, keys, values, steps.shape[1], key_dim)
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        rate, bias = constants
        decays = (rate * functional.softplus(steps + bias)).exp()[..., None, None]

        def advance(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
            state = decays[row] * state
            state = state + k[row].mT @ (strengths[row, :, None, None].sigmoid() * (v[row] - k[row] @ state))
            return q[row] @ state / key_dim**0.5, state

        return _row_by_row(advance, (steps.shape[1], key_dim, v.shape[-1]), states, links)

    def selective_scan(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        steps: Tensor,
        constants: Tensor,
        key_dim: int,
        states: Handle,
        links: Tensor,
    ) -> Tensor:
        q, k, v = _by_head(queries, keys, values, steps.shape[1], key_dim)
        rate, bias, skip = constants[..., None, None]
        dt = functional.softplus(steps[..., None, None] + bias)

        def advance(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
            state = (rate * dt[row]).exp() * state + k[row].mT @ (dt[row] * v[row])
            return q[row] @ state + skip * v[row], state

        return _row_by_row(advance, (steps.shape[1], key_dim, v.shape[-1]), states, links)

    def sample(self, logits: Tensor, rows: Sequence[int], draws: Sequence[SamplingRow]) -> list[int]:
        return [_choose(_edited(logits[row].clone(), draw), draw) for row, draw in zip(rows, draws, strict=True)]

    def score(self, logits: Tensor, rows: Sequence[int], token_ids: Sequence[int], num_top: int) -> Scores:
        logprobs = logits[list(rows)].log_softmax(-1).nan_to_num(LOGPROB_FLOOR).clamp(min=LOGPROB_FLOOR)
        top, top_ids = logprobs.topk(num_top)
        return Scores(logprobs[range(len(rows)), list(token_ids)].numpy(), top_ids.numpy(), top.numpy())


def _by_head(queries: Tensor, keys: Tensor, values: Tensor, num_heads: int, key_dim: int) -> list[Tensor]:
    """Each as [rows, heads, 1, its size]."""
    group = num_heads * key_dim // keys.shape[1]
    shared = [x.unflatten(1, (-1, 1, key_dim)).repeat_interleave(group, 1) for x in (queries, keys)]
    return [*shared, values.unflatten(1, (num_heads, 1, -1))]


def _row_by_row(
    advance: Callable[[int, Tensor], tuple[Tensor, Tensor]], shape: tuple[int, ...], states: Tensor, links: Tensor
) -> Tensor:
    """`advance` gives a row's result, and the state after it."""
    state, results = torch.zeros(shape), []
    size = state.numel()
    for row, (source, target) in enumerate(links.tolist()):
        if source >= 0:
            state = states[source, :size].view(shape)
        elif source == -2:
            state = torch.zeros(shape)
        result, state = advance(row, state)
        results.append(result.flatten())
        if target >= 0:
            states[target, :size] = state.flatten()
    return torch.stack(results)


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    ranges: Tensor,
    scale: float,
    sinks: Tensor | None = None,
    soft_cap: float = 0.0,
) -> Tensor:
    """Keys and values are [tokens, heads, size]."""
    q = queries.unflatten(1, (-1, keys.shape[2])).transpose(0, 1)
    k, v = (x.transpose(0, 1).repeat_interleave(len(q) // keys.shape[1], 0) for x in (keys, values))
    scores = scale * q @ k.mT
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    tokens = torch.arange(len(keys))
    seen = (ranges[:, :1] <= tokens) & (tokens < ranges[:, 1:])
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, len(queries), 1)], dim=2)
    shares = scores.softmax(-1)[..., : len(keys)].masked_fill(~seen, 0)
    return (shares @ v).transpose(0, 1).flatten(1)


def _edited(logits: Tensor, draw: SamplingRow) -> Tensor:
    if draw.repeated_ids is not None:
        ids, penalty = torch.tensor(draw.repeated_ids), draw.repetition_penalty
        logits[ids] = torch.where(logits[ids] > 0, logits[ids] / penalty, logits[ids] * penalty)
    if draw.bias_ids is not None:
        logits.index_add_(0, torch.tensor(draw.bias_ids), torch.tensor(draw.biases))
    if draw.mask is not None:
        allowed = np.unpackbits(draw.mask.view(np.uint8), count=len(logits), bitorder="little")
        logits[torch.from_numpy(allowed == 0)] = -torch.inf
    return logits


def _choose(logits: Tensor, draw: SamplingRow) -> int:
    if not logits.max().isfinite():
        return -1
    if draw.temperature == 0:
        return int(logits.argmax())
    ranked, ids = logits.double().sort(descending=True, stable=True)
    shares = ((ranked - ranked[0]) / draw.temperature)[: draw.top_k or None].softmax(0)
    kept = (shares.cumsum(0) - shares < draw.top_p) & (shares >= draw.min_p * shares[0])
    kept[0] = True
    # The draw walks the kept tokens in order of id, which a kernel can do without sorting the vocabulary.
    ids, order = ids[: len(kept)][kept].sort()
    bounds = shares[kept][order].cumsum(0)
    return int(ids[(bounds <= draw.uniform * bounds[-1]).sum()])
