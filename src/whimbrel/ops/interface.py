"""The ops that models compute with. Host data is numpy; what lives on the device is opaque.

Every op works on rows that do not affect each other (attention reads other rows only through its keys, and a
recurrent op through its state), and gives a row the same bits whatever rows stand beside it. That is where
"same request, same bits" comes from.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from whimbrel.checkpoints.matrix import Matrix

Precision: TypeAlias = Literal["float32", "float16", "bfloat16", "int8", "int4"]
Format: TypeAlias = Precision | Literal["stored"]
"""How a backend holds a matrix. "stored" keeps each matrix's own values, packed where its checkpoint quantized it."""
Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "sigmoid", "tanh"]

Tensor: TypeAlias = Any
"""[rows, width] of floats or of int32. Models may use `+` and `*` on it, and nothing else but ops.

The right side of `+` or `*` is a number, or a tensor of the same shape, of one row, or of one column.
"""
Handle: TypeAlias = Any
"""Weights, KV pages or recurrent states in a backend's own layout."""

LOGPROB_FLOOR = -9999.0
STRIP_WIDTH = 16  # a scan works on this many of a head's values at a time


def scan_state_floats(num_heads: int, key_dim: int, value_dim: int) -> int:
    """The size of a slot for `Ops.delta_rule` or `Ops.selective_scan`."""
    return num_heads * key_dim * -(-value_dim // STRIP_WIDTH) * STRIP_WIDTH


@dataclass(frozen=True)
class Origin:
    """Where a model's weights come from, for a backend that keeps them on disk between starts."""

    label: str
    precision: str
    content_id: Callable[[], str]
    folder: str | None = None  # where to keep them, if not in Whimbrel's cache
    max_resident_bytes: int | None = None  # the rest are mapped only while an op reads them


class SamplingRow(NamedTuple):
    """How to choose one token from one row of logits."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float  # in [0, 1): the only randomness
    repetition_penalty: float = 1.0
    repeated_ids: np.ndarray | None = None  # int32, each once
    bias_ids: np.ndarray | None = None  # int32; an id that comes twice gets both biases
    biases: np.ndarray | None = None  # float32
    mask: np.ndarray | None = None  # int32; token i is allowed if bit i % 32 of word i // 32 is set


class Scores(NamedTuple):
    chosen: np.ndarray  # [rows]
    top_ids: np.ndarray  # [rows, num_top], best first
    top: np.ndarray


class SigmoidRouting(NamedTuple):
    """Experts are chosen by sigmoid(logit) + bias, and their shares are scale * sigmoid(logit)."""

    top_k: int
    renormalize: bool  # before the scale, the shares are divided by their sum + eps
    scale: float = 1.0
    num_groups: int = 1  # equal runs of experts, each of which counts for the sum of its two best
    top_groups: int = 1  # only the experts of this many groups can be chosen
    eps: float = 1e-20


class ClampedGate(NamedTuple):
    """Experts that have biases, and compute activation(min(gate, limit)) * (clamp(up, -limit, limit) + 1)."""

    limit: float
    inner_biases: np.ndarray  # float32, a row for each expert: the gate's, and then up's
    down_biases: np.ndarray


class Ops(Protocol):
    device: str
    instruction_set: str
    num_threads: int
    num_spare_rows: int  # a step of up to this many rows costs little more than a step of one
    max_logit_rows: int  # the head is given at most this many rows at a time

    # Loading

    def load_linear(self, matrix: Matrix, precision: Format, gate: Matrix | None = None) -> Handle:
        """With a gate, `linear` gives activation(gate x) * (matrix x)."""

    def load_head(self, matrix: Matrix, precision: Format) -> Handle:
        """A linear layer whose largest outputs matter most."""

    def load_experts(
        self,
        gates: Sequence[Matrix],
        ups: Sequence[Matrix],
        downs: Sequence[Matrix],
        precision: Format,
        clamped: ClampedGate | None = None,
    ) -> Handle:
        """If `gates` is empty, an expert is down(activation(up x))."""

    def load_linear_by_head(self, matrices: Sequence[Matrix], precision: Format) -> Handle: ...

    def load_embedding(self, matrix: Matrix, precision: Format) -> Handle:
        """`precision` is a float type, or "stored"."""

    def finish_loading(self, origin: Origin | None) -> None:
        """Make every handle usable."""

    def free_memory_bytes(self, rehearse: Callable[[], None]) -> int:
        """What is left for KV pages. `rehearse` runs the largest step, for a backend that measures what it takes."""

    def kv_bytes_per_token(self, num_heads: int, head_dim: int, latent_dim: int = 0) -> int:
        """Of one layer."""

    def allocate_kv(
        self, num_blocks: int, block_size: int, num_heads: int, head_dim: int, latent_dim: int = 0
    ) -> Handle:
        """One layer's pages. Slot s is token s % block_size of block s // block_size.

        With a `latent_dim` they hold keys alone, and the first `latent_dim` elements of a key are also its value.
        """

    def allocate_state(self, num_slots: int, num_floats: int) -> Handle:
        """One layer's recurrent states, in float32. A slot must be stored to before it is read."""

    def export_block(self, pools: Sequence[Handle], block: int) -> list[np.ndarray]:
        """The bytes of one block of these pages, or one slot of these states. They are good until the next op."""

    def import_block(self, pools: Sequence[Handle], block: int, content: np.ndarray) -> None:
        """`content` is what `export_block` gave, end to end. Several threads may do both at once, to other blocks."""

    # Running

    def upload(self, array: np.ndarray) -> Tensor:
        """From two dimensions of float32 or int32."""

    def download(self, x: Tensor) -> np.ndarray: ...

    def record(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Run `function` once to note its ops, and replay them from then on, for any number of rows.

        It takes tensors (or arrays, which are uploaded) whose widths never change, and may not branch on them.
        """

    def have_same_rows(self, x: Tensor, y: Tensor) -> bool:
        """Whether the rows of both follow one input of the recording. The rows of `take_rows` follow its indices."""

    def call_host(self, function: Callable[[Any], Any], x: Tensor) -> Tensor:
        """A step that every replay hands back to Python, such as an all-reduce.

        `function` takes x as the backend holds it (an array on a CPU, else a torch tensor), leaves it unchanged,
        uses no op, and returns a new one of the same kind.
        """

    # Products

    def linear(
        self, x: Tensor, weight: Handle, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Tensor:
        """`bias` has one row, or one for each row of x. With a gate it has the gate's columns, then the matrix's."""

    def linear_by_head(self, x: Tensor, weights: Handle) -> Tensor:
        """Each head of x goes through a matrix of its own."""

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        """The ids of each row's largest `top_k` logits, best first, and their softmax shares."""

    def route_by_sigmoid(self, logits: Tensor, bias: Tensor, routing: SigmoidRouting) -> tuple[Tensor, Tensor]:
        """The ids of each row's experts, best first, and their shares. `bias` has one row."""

    def experts(self, x: Tensor, ids: Tensor, shares: Tensor, weights: Handle, activation: Activation) -> Tensor:
        """For each row, the sum over its experts of share * down(activation(gate x) * up x)."""

    # Rows and columns

    def embed(self, ids: Tensor, table: Handle) -> Tensor: ...

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        """With [n, k] indices, each output row is k rows of x side by side. Index -1 gives zeros."""

    def put_rows(self, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
        """A copy of x, with row indices[i] replaced by rows[i]."""

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]: ...

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Side by side."""

    def reshape(self, x: Tensor, width: int) -> Tensor: ...

    # Element by element

    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    def clamp(self, x: Tensor, lowest: float, highest: float) -> Tensor: ...

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Each run of the weight's width is normalized alone, so a head's norm needs no reshape."""

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    # Attention

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Tensor:
        """[rows, 2 * head_dim]: scale times the cosines, then the sines, of positions @ frequencies.

        `positions` is int32 [rows, axes] and `frequencies` is [axes, head_dim].
        """

    def rotate(self, x: Tensor, rotation: Tensor, pair_distance: int, head_dim: int = 0) -> Tensor:
        """RoPE on every head: within each run of 2 * pair_distance, element i turns with i + pair_distance.

        `head_dim` is for heads that are wider than the rotation. Their other elements stay as they are.
        """

    def write_kv(self, pages: Handle, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        """Latent pages take no values."""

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
        """`table` is one column of block ids. Row r has key_ranges[r] = (offset, first, end): it sees tokens
        [first, end) of the sequence whose blocks start at table[offset]. A row that sees nothing gives zeros.

        `sinks` is one row with a score for each head, which joins the softmax and has no value. A `soft_cap` turns
        each scaled score s into soft_cap * tanh(s / soft_cap).
        """

    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, ranges: Tensor, head_dim: int, scale: float
    ) -> Tensor:
        """For towers: query r sees the rows [ranges[r, 0], ranges[r, 1]) of keys and values."""

    # Recurrent layers. `links` is int32 [rows, 2]. Its first column says where a row's state comes from: a slot, -1 for
    # the row before, or -2 for zeros. The second is the slot to which the state after the row is stored, or -1.
    # A sequence may store to the slot that it started from, but to none that another sequence of the step uses.

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: Literal["silu"] | None,
        states: Handle,
        links: Tensor,
    ) -> Tensor:
        """Each channel alone, over a row and those before it. `weight` is [taps, width], the oldest row's first.

        There are 2 to 16 taps, and a slot has (taps - 1) * width floats.
        """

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
        """Gated DeltaNet. A head has a column of `steps` and of `strengths`, and a state S of [key_dim, value_dim].
        Neighbouring heads share queries and keys, if those have fewer. `constants` is [2, heads]: rate and bias.

        With q and k scaled to length 1: S *= exp(rate * softplus(step + bias)), then
        S += outer(k, sigmoid(strength) * (v - k @ S)), and the result is q @ S / sqrt(key_dim).
        """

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
        """Mamba2, whose C, B and x are queries, keys and values. `constants` is [3, heads]: rate, bias and skip.

        With dt = softplus(step + bias): S = exp(rate * dt) * S + outer(k, dt * v), and the result is q @ S + skip * v.
        """

    # Choosing tokens

    def sample(self, logits: Tensor, rows: Sequence[int], draws: Sequence[SamplingRow]) -> list[int]:
        """A token for each of these rows, or -1 where a row has no finite choice."""

    def score(self, logits: Tensor, rows: Sequence[int], token_ids: Sequence[int], num_top: int) -> Scores:
        """Logprobs, none below LOGPROB_FLOOR."""


class QueuedTokens(NamedTuple):
    ids: Tensor  # int32 [rows, 1]; ops and recordings may read it at once
    wait: Callable[[], list[int]]  # for the same ids, and not for any work that was queued after them


@runtime_checkable
class AsynchronousOps(Protocol):
    """What a backend adds to `Ops` if its ops only queue their work. The engine then plans a step ahead."""

    def queue_sample(self, logits: Tensor, rows: Sequence[int], draws: Sequence[SamplingRow]) -> QueuedTokens:
        """As `sample`, without waiting for the device."""
