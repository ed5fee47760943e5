"""The layers that stand in for attention in hybrid models. Each keeps a state of a fixed size for a sequence."""

from functools import partial
from typing import Literal

import numpy as np

from whimbrel.checkpoints.configs.qwen3_5 import Qwen35TextConfig
from whimbrel.checkpoints.configs.recurrent import Mamba2Shape
from whimbrel.models.batch import Batch
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.rope import Rotation
from whimbrel.models.layers.sharding import Selection, Shard, even_shards
from whimbrel.ops.interface import Tensor, scan_state_floats


class CausalConvolution:
    """Each channel alone, over a token and the few before it."""

    def __init__(
        self, builder: LayerBuilder, channels: Shard, num_taps: int, has_bias: bool, activation: Literal["silu"] | None
    ) -> None:
        self.ops, self.activation = builder.ops, activation
        weight = builder.matrix("weight", channels.total, 1, num_taps).read(0, channels.total)
        self.weight = self.ops.upload(weight[channels.span].T.astype(np.float32, order="C"))
        self.bias = self.ops.upload(builder.array("bias", channels.total)[None, channels.span]) if has_bias else None
        self.tail = builder.state_pool((num_taps - 1) * len(channels))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        states, links = self.tail.pool(batch), self.tail.links(batch)
        return self.ops.convolve(x, self.weight, self.bias, self.activation, states, links)


class ShortConvolution:
    """LFM2's: a convolution between two gates."""

    def __init__(self, builder: LayerBuilder, width: int, num_taps: int, has_bias: bool) -> None:
        self.ops, channels = builder.ops, builder.shard(width)
        self.widths = [len(channels)] * 3
        self.in_proj = builder.linear("in_proj", width, Selection.side_by_side(channels, channels, channels), has_bias)
        self.conv = CausalConvolution(builder / "conv", channels, num_taps, has_bias, None)
        self.out_proj = builder.linear("out_proj", channels, width, has_bias)

    def __call__(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        in_gate, out_gate, x = self.ops.split(self.in_proj(hidden), self.widths)
        return self.out_proj(out_gate * self.conv(in_gate * x, batch))


def _decay_constants(builder: LayerBuilder, heads: Shard) -> np.ndarray:
    """[2, heads]: each one's rate of decay, and the bias of its time step."""
    rates = -np.exp(builder.array("A_log", heads.total))
    return np.stack([rates[heads.span], builder.array("dt_bias", heads.total)[heads.span]])


class GatedDeltaNet:
    """A head's state maps keys to values. A token lets it fade, and then corrects what it gives for its own key."""

    def __init__(self, builder: LayerBuilder, config: Qwen35TextConfig) -> None:
        self.ops, width = builder.ops, config.hidden_size
        self.key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        heads, key_heads = builder.shard_heads(config.linear_num_value_heads, config.linear_num_key_heads, 1)
        keys, values = key_heads.times(self.key_dim), heads.times(value_dim)
        channels = Selection.side_by_side(keys, keys, values)
        self.key_width, self.value_width, self.num_heads = len(keys), len(values), len(heads)

        if builder.has("in_proj_qkvz.weight"):
            outputs = _grouped_by_key_head(key_heads.total, keys, keys, values, values)
            self.in_proj = builder.fused_linear(width, in_proj_qkvz=outputs)
        else:
            self.in_proj = builder.fused_linear(width, in_proj_qkv=channels, in_proj_z=values)
        exact = builder.unquantized()  # an error in a decay grows with every token
        if builder.has("in_proj_ba.weight"):
            self.in_proj_ba = exact.fused_linear(width, in_proj_ba=_grouped_by_key_head(key_heads.total, heads, heads))
        else:
            self.in_proj_ba = exact.fused_linear(width, in_proj_b=heads, in_proj_a=heads)

        self.conv1d = CausalConvolution(builder / "conv1d", channels, config.linear_conv_kernel_dim, False, "silu")
        self.constants = self.ops.upload(_decay_constants(builder, heads))
        self.state = builder.state_pool(scan_state_floats(len(heads), self.key_dim, value_dim))
        self.norm = builder.rms_norm("norm", value_dim, config.rms_norm_eps, offset=0.0)
        self.out_proj = builder.linear("out_proj", values, width)

    def __call__(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        ops, widths = self.ops, (self.key_width, self.key_width, self.value_width)
        mixed, gates = self._parted(self.in_proj(hidden), sum(widths), self.value_width)
        strengths, steps = self._parted(self.in_proj_ba(hidden), self.num_heads, self.num_heads)
        queries, keys, values = ops.split(self.conv1d(mixed, batch), widths)
        states, links = self.state.pool(batch), self.state.links(batch)
        read = ops.delta_rule(queries, keys, values, steps, strengths, self.constants, self.key_dim, states, links)
        return self.out_proj(self.norm(read) * ops.activate(gates, "silu"))

    def _parted(self, projections: list[Tensor], *widths: int) -> list[Tensor]:
        return self.ops.split(projections[0], widths) if len(projections) == 1 else projections


def _grouped_by_key_head(num_key_heads: int, *parts: Shard) -> Selection:
    """The parts one after the other, from a module that has all of one key head's outputs before the next one's."""
    total = sum(part.total for part in parts)
    by_key_head = np.arange(total).reshape(num_key_heads, -1)
    ends = np.cumsum([part.total // num_key_heads for part in parts])
    columns = np.split(by_key_head, ends[:-1], axis=1)
    return Selection.of(total, *(rows.ravel()[part.span] for rows, part in zip(columns, parts, strict=True)))


class Mamba2:
    """A head's state maps keys (B) to values (x). A token lets it fade and adds its pair; queries (C) read it."""

    def __init__(self, builder: LayerBuilder, width: int, shape: Mamba2Shape, eps: float) -> None:
        self.ops, self.state_size = builder.ops, shape.state_size
        heads, groups = builder.shard_heads(shape.num_heads, shape.num_groups, 1)
        values, keys = heads.times(shape.head_dim), groups.times(shape.state_size)
        channels = Selection.side_by_side(values, keys, keys)
        self.projected_widths = len(values), len(channels), len(heads)
        self.convolved_widths = len(values), len(keys), len(keys)

        self.in_proj = builder.linear(
            "in_proj", width, Selection.side_by_side(values, channels, heads), shape.proj_bias
        )
        self.conv1d = CausalConvolution(builder / "conv1d", channels, shape.num_taps, shape.conv_bias, "silu")
        skips = builder.array("D", heads.total)[None, heads.span]
        self.constants = self.ops.upload(np.concatenate([_decay_constants(builder, heads), skips]))
        self.state = builder.state_pool(scan_state_floats(len(heads), shape.state_size, shape.head_dim))
        self.norm = GroupNorm(builder, "norm", values, shape.num_groups, eps)
        self.out_proj = builder.linear("out_proj", values, width, shape.proj_bias)

    def __call__(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        ops = self.ops
        gates, mixed, steps = ops.split(self.in_proj(hidden), self.projected_widths)
        values, keys, queries = ops.split(self.conv1d(mixed, batch), self.convolved_widths)
        states, links = self.state.pool(batch), self.state.links(batch)
        read = ops.selective_scan(queries, keys, values, steps, self.constants, self.state_size, states, links)
        return self.out_proj(self.norm(read * ops.activate(gates, "silu")))


class GroupNorm:
    """An RMS norm of each group of channels, with a weight for every channel.

    A group may lie on several ranks, so each gathers all channels and keeps its own part of the result.
    """

    def __init__(self, builder: LayerBuilder, name: str, channels: Shard, num_groups: int, eps: float) -> None:
        self.ops, self.channels = builder.ops, channels
        self.whole = builder.rms_norm(name, channels.total, eps)
        self.ones = builder.weightless_norm(channels.total // num_groups, eps).weight if num_groups > 1 else None

    def __call__(self, x: Tensor) -> Tensor:
        channels, process_group = self.channels, self.channels.process_group
        if not process_group:
            return self._of_all_channels(x)
        widths = [len(shard) for shard in even_shards(channels.total, process_group)]
        y = self._of_all_channels(self.ops.call_host(partial(process_group.join, widths), x))
        return self.ops.split(y, widths)[process_group.rank]

    def _of_all_channels(self, x: Tensor) -> Tensor:
        if self.ones is None:
            return self.whole(x)
        weight, eps, target = self.whole.weight, self.whole.eps, self.whole.lora_target
        assert target
        return target.add_updates(x, self._by_group(x, weight, eps), self._by_group, eps)

    def _by_group(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.ops.rms_norm(x, self.ones, eps) * weight
