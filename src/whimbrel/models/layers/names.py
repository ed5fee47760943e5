"""Where a checkpoint keeps its modules. Publishers, releases of transformers and mlx each have their own habits."""

import logging
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from whimbrel.checkpoints.matrix import Matrix
from whimbrel.core.errors import StartupError
from whimbrel.models.layers.builder import LayerBuilder

logger = logging.getLogger(__name__)

_BODIES = (
    "model",
    "model.language_model",
    "language_model.model",
    "model.language_model.model",
    "model.language_model.language_model",
    "language_model",
)
_HEADS = ("lm_head", "language_model.lm_head", "model.language_model.lm_head")


class DecoderNames(NamedTuple):
    body: str
    embedding: str
    head: str  # the embedding, if they are tied
    vocab_size: int  # the head's rows


def find_module(builder: LayerBuilder, probe: str, *modules: str) -> LayerBuilder:
    """The first of `modules` that has the tensor `probe`, with or without "model." before it. Else the very first."""
    for module in modules:
        for name in (module, f"model.{module}", module.removeprefix("model.")):
            if builder.has(f"{name}.{probe}"):
                return builder / name
    return builder / modules[0]


def find_decoder(
    builder: LayerBuilder,
    body: str,
    head: str,
    vocab_size: int,
    is_tied: bool,
    embedding: str = "embed_tokens",
    norm: str = "norm",
) -> DecoderNames:
    """`body` and `head` are the family's published names. A tool that adds tokens may leave `vocab_size` as it was."""
    body = next((name for name in (body, *_BODIES) if builder.has(f"{name}.{norm}.weight")), body)
    head = next((name for name in (head, *_HEADS) if builder.has(f"{name}.weight")), head)
    embedding = f"{body}.{embedding}"
    has_embedding, has_head = (builder.has(f"{name}.weight") for name in (embedding, head))
    embedding_rows, head_rows = (builder.weights.num_rows(f"{name}.weight") for name in (embedding, head))
    if is_tied and has_head and not has_embedding:  # of two tied tensors, safetensors keeps either
        embedding = head
    elif is_tied and has_head and head_rows and embedding_rows and head_rows != embedding_rows:
        logger.warning(f"{head}.weight is of another size than the embedding that it is tied to, and is passed over.")
        builder.weights.ignore(prefix=f"{head}.")
        head = embedding
    elif is_tied and not has_head:
        head = embedding
    elif has_embedding and not has_head:
        raise StartupError(
            f"The weight {head}.weight is missing, and tie_word_embeddings in config.json is false. Set it to true "
            "if the base model has it so; otherwise the checkpoint was saved without its head."
        )
    num_rows = builder.weights.num_rows(f"{head}.weight") or vocab_size
    if num_rows != vocab_size:
        logger.warning(f"config.json has vocab_size {vocab_size}, but the weights have {num_rows} tokens, which holds.")
    return DecoderNames(body, embedding, head, num_rows)


class ExpertMatrices(NamedTuple):
    gates: list[Matrix]
    ups: list[Matrix]
    downs: list[Matrix]


def find_experts(builder: LayerBuilder, count: int, width: int, inner_width: int) -> ExpertMatrices:
    """Under `builder`, as a module for each expert or as tensors that hold them all."""
    shapes = {"gate_proj": (inner_width, width), "up_proj": (inner_width, width), "down_proj": (width, inner_width)}
    for module in ("switch_mlp", "experts.switch_glu", "experts"):  # mlx's
        if builder.has(f"{module}.gate_proj.weight"):
            stacks = (builder.expert_matrices(f"{module}.{name}.weight", count, *shapes[name]) for name in shapes)
            return ExpertMatrices(*stacks)
    if builder.has("experts.gate_up_proj"):
        return _gates_above_ups(*_packed_experts(builder / "experts", count, width, inner_width))
    if builder.has("input_linear.weight"):  # Granite's
        fused = builder.expert_matrices("input_linear.weight", count, 2 * inner_width, width)
        return _gates_above_ups(fused, builder.expert_matrices("output_linear.weight", count, width, inner_width))
    names = ("w1", "w3", "w2") if builder.has("experts.0.w1.weight") else tuple(shapes)  # Mixtral's and LFM2's
    return ExpertMatrices(
        *(
            [builder.matrix(f"experts.{index}.{name}.weight", *shape) for index in range(count)]
            for name, shape in zip(names, shapes.values(), strict=True)
        )
    )


def _gates_above_ups(fused: list[Matrix], downs: list[Matrix]) -> ExpertMatrices:
    size = downs[0].num_inputs
    return ExpertMatrices([each.rows(0, size) for each in fused], [each.rows(size, 2 * size) for each in fused], downs)


def _packed_experts(builder: LayerBuilder, count: int, width: int, inner_width: int) -> list[list[Matrix]]:
    """Each expert's gate above its up, and its down. Qwen3-VL's are published with their inputs first."""
    shapes = {"gate_up_proj": (2 * inner_width, width), "down_proj": (width, inner_width)}
    stored = {name: builder.weights.stored_shape(builder.prefix + name)[1:] for name in shapes}
    if any(stored[name] != shape[::-1] for name, shape in shapes.items()):  # one of the two may be square
        return [builder.expert_matrices(name, count, *shape) for name, shape in shapes.items()]
    stacks = [builder.expert_matrices(name, count, *stored[name]) for name in shapes]
    if stacks[0][0].quantized:
        raise StartupError(
            f"The weight {builder.prefix}gate_up_proj is quantized with its inputs first, which is not supported. "
            "Choose a copy with a tensor for each expert, a GGUF, or the original with --quantization."
        )
    return [[matrix.transposed() for matrix in stack] for stack in stacks]


class TransposedExperts:
    """Llama 4 and gpt-oss have a layer's experts in one tensor of floats, [experts, inputs, outputs].

    An output's weights are thus spread over its whole expert, so the expert that is being read stays in memory.
    """

    def __init__(self) -> None:
        self.block = lru_cache(maxsize=1)(lambda tensor, expert: tensor.read(expert, expert + 1))

    def matrices(self, builder: LayerBuilder, count: int, width: int, gates: range, ups: range) -> ExpertMatrices:
        """`gates` and `ups` say which outputs of `gate_up_proj` are theirs."""
        gate_up = builder.matrix("experts.gate_up_proj", count, width, 2 * len(gates))
        down = builder.matrix("experts.down_proj", count, len(gates), width)
        return ExpertMatrices(
            self._cut(gate_up, width, gates), self._cut(gate_up, width, ups), self._cut(down, len(gates), range(width))
        )

    def _cut(self, tensor: Matrix, num_inputs: int, outputs: range) -> list[Matrix]:
        def reader(expert: int) -> Callable[[int, int], np.ndarray]:
            def read(start: int, end: int) -> np.ndarray:
                block, wanted = self.block(tensor, expert).reshape(num_inputs, -1), outputs[start:end]
                return np.ascontiguousarray(block[:, wanted.start : wanted.stop : wanted.step].T)

            return read

        name = f"{tensor.name}[{{}},{outputs.start}:{outputs.stop}]"
        return [
            Matrix(name.format(expert), len(outputs), num_inputs, reader(expert), tensor.float_type)
            for expert in range(tensor.num_outputs)
        ]
