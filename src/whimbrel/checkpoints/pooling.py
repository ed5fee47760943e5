"""What a checkpoint says about making one vector, or one score, of a text. The files are sentence-transformers'."""

import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from whimbrel.checkpoints.configs.encoder import EncoderConfig
from whimbrel.checkpoints.configs.section import DERIVED, Count, Index, Section, Values, read_section
from whimbrel.checkpoints.files import fault_in
from whimbrel.core.errors import StartupError
from whimbrel.core.tasks import Task

if TYPE_CHECKING:
    from whimbrel.checkpoints.checkpoint import Checkpoint

PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DenseActivation: TypeAlias = Literal["tanh", "sigmoid", "relu", "gelu", "silu"]
SectionT = TypeVar("SectionT", bound=Section)

GGUF_POOLING_FOLDER = "1_Pooling"  # under which a GGUF's side files have its pooling type

# The switches of older files, in the order in which their vectors are joined.
_MODE_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_MODES_OF_FLAG: dict[str, PoolingMode] = {"cls": "cls", "mean": "mean", "last": "lasttoken"}
_ACTIVATIONS: dict[str, DenseActivation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}
_MODULE_ORDER = re.compile(r"(Transformer )?(LogitScore |Pooling (Dense )*(Normalize )?)?")


class Dense(Struct, frozen=True):
    """A linear layer after the pooling, with its weights in a folder of its own."""

    folder: str
    num_inputs: int
    num_outputs: int
    has_bias: bool
    activation: DenseActivation | None


class Pooling(Struct, frozen=True):
    task: Task
    modes: tuple[PoolingMode, ...]  # several stand side by side
    width: int  # of an embedding; 1 for a score
    max_tokens: int | None = None  # the length that it was tuned for
    lowercases: bool = False
    # Of an embedder
    dense: tuple[Dense, ...] = ()
    normalizes: bool = False
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    includes_prompt: bool = True  # whether a prompt's tokens are pooled too
    # Of a reranker
    has_sigmoid: bool = True
    # A decoder without a classifier answers with a word: its score is the first one's logit, less any second one's.
    answer_ids: tuple[int, ...] = ()


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return _class_name(self.type)


class _PoolingFile(Section, frozen=True):
    pooling_mode: tuple[PoolingMode, ...] = ("mean",)
    include_prompt: bool = True

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        modes = values.get("pooling_mode") or [mode for key, mode in _MODE_SWITCHES.items() if values.get(key)]
        return values | {"pooling_mode": [modes] if isinstance(modes, str) else modes or None}


class _DenseFile(Section, frozen=True):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False

    def check(self) -> None:
        is_known = _class_name(self.activation_function) in _ACTIVATIONS
        self.require(is_known, "activation_function", f"is not supported; supported are {', '.join(_ACTIVATIONS)}")
        self.require(not self.use_residual, "use_residual", "is not supported")


class _LogitScoreFile(Section, frozen=True):
    true_token_id: Index
    false_token_id: Index | None = None


class _TransformerFile(Section, frozen=True):
    max_seq_length: Count | None = None
    do_lower_case: bool = False


class _ModelFile(Section, frozen=True):
    prompts: dict[str, str] = DERIVED
    default_prompt_name: str | None = None
    activation_fn: str | None = None

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        if isinstance(prompts := values.get("prompts"), dict):
            return values | {"prompts": {name: text or "" for name, text in prompts.items()}}
        return values

    def derived(self) -> Values:
        return {"prompts": {}}

    def check(self) -> None:
        self.require(self.default_prompt_name in (None, *self.prompts), "default_prompt_name", "is not among prompts")


def read_pooling(checkpoint: "Checkpoint", task: str, mode: str | None) -> Pooling | None:
    """None unless it is to embed or to rerank. `task` and `mode` are the flags --task and --pooling."""
    tasks = checkpoint.family.tasks
    if task not in ("auto", *tasks):
        raise StartupError(f"--task is {task}, but a model of this architecture can only {' or '.join(tasks)}.")
    modules = _read_modules(checkpoint) if task != "generate" and "embed" in tasks else []
    if task == "auto":
        task = _own_task(checkpoint, modules, mode)
    if task not in ("embed", "score"):
        if mode:
            raise StartupError(f"--pooling is for a model that makes embeddings, and this one's task is {task}.")
        return None
    _check_order(checkpoint, modules)
    pooling = _embedder(checkpoint, modules, mode) if task == "embed" else _reranker(checkpoint, modules)
    if not isinstance(checkpoint.typed_config, EncoderConfig):
        _check_decoder(checkpoint, pooling)
    text = _read(checkpoint, _TransformerFile, "sentence_bert_config.json")
    return replace(
        pooling, max_tokens=text.max_seq_length or _tokenizer_limit(checkpoint), lowercases=text.do_lower_case
    )


def dense_files(checkpoint: "Checkpoint") -> list[Path]:
    layers = checkpoint.pooling.dense if checkpoint.pooling else ()
    return [Path(checkpoint.folder, layer.folder, "model.safetensors") for layer in layers]


def _own_task(checkpoint: "Checkpoint", modules: list[_Module], mode: str | None) -> Task:
    tasks, kinds = checkpoint.family.tasks, {module.kind for module in modules}
    if "embed" not in tasks:
        return tasks[0]
    if mode or "Pooling" in kinds:
        return "embed"
    # As first published, Qwen3-Reranker differs from a chat model in nothing but its name.
    names = f"{checkpoint.folder} {checkpoint.config.get('_name_or_path')}".lower()
    is_named = checkpoint.config["model_type"] == "qwen3" and "qwen3-reranker" in names
    if "score" in tasks and (_has_classifier(checkpoint) or "LogitScore" in kinds or is_named):
        return "score"
    return tasks[0]


def _embedder(checkpoint: "Checkpoint", modules: list[_Module], mode: str | None) -> Pooling:
    config = checkpoint.text_config
    pooling = _PoolingFile(("mean",) if isinstance(config, EncoderConfig) else ("lasttoken",))
    for module in modules:
        if module.kind == "Pooling":
            pooling = _read(checkpoint, _PoolingFile, f"{module.path}/config.json", is_required=True)
    modes = (_MODES_OF_FLAG[mode],) if mode else pooling.pooling_mode
    width, dense = len(modes) * config.hidden_size, []
    for module in modules:
        if module.kind == "Dense":
            dense.append(_dense(checkpoint, module.path, width))
            width = dense[-1].num_outputs
    model = _read(checkpoint, _ModelFile, "config_sentence_transformers.json")
    return Pooling(
        "embed",
        modes,
        width,
        dense=tuple(dense),
        # A GGUF does not say, and llama.cpp normalizes.
        normalizes=bool(checkpoint.gguf) or any(module.kind == "Normalize" for module in modules),
        prompts=model.prompts,
        default_prompt_name=model.default_prompt_name,
        includes_prompt=pooling.include_prompt,
    )


def _dense(checkpoint: "Checkpoint", folder: str, num_inputs: int) -> Dense:
    name = f"{folder}/config.json"
    file = _read(checkpoint, _DenseFile, name, is_required=True)
    if file.in_features != num_inputs:
        raise StartupError(f"{checkpoint.path_of(name)} has in_features {file.in_features}, but is given {num_inputs}.")
    return Dense(folder, num_inputs, file.out_features, file.bias, _ACTIVATIONS[_class_name(file.activation_function)])


def _reranker(checkpoint: "Checkpoint", modules: list[_Module]) -> Pooling:
    config, values = checkpoint.typed_config, checkpoint.config
    if any(module.kind == "Pooling" for module in modules):
        raise StartupError(f"--task is score, but {checkpoint.folder} makes embeddings; leave the flag out.")
    if _has_classifier(checkpoint):
        labels = values.get("id2label")
        num_labels = len(labels) if isinstance(labels, dict) else values.get("num_labels", 2)
        if num_labels != 1:
            raise StartupError(
                f"{checkpoint.folder} is a classifier with {num_labels} labels, and a reranker has one. "
                "--task embed serves its embeddings."
            )
    model = _read(checkpoint, _ModelFile, "config_sentence_transformers.json")
    pooling = Pooling(
        "score",
        ("lasttoken",),
        1,
        prompts=model.prompts,
        default_prompt_name=model.default_prompt_name,
        has_sigmoid=_has_sigmoid(checkpoint, model),
    )
    if isinstance(config, EncoderConfig):
        return replace(pooling, modes=(config.classifier_pooling,))
    return pooling if _has_classifier(checkpoint) else replace(pooling, answer_ids=_answer_ids(checkpoint, modules))


def _has_classifier(checkpoint: "Checkpoint") -> bool:
    return "ForSequenceClassification" in str(checkpoint.config.get("architectures"))


def _has_sigmoid(checkpoint: "Checkpoint", model: _ModelFile) -> bool:
    """Releases of sentence-transformers have kept this in three places."""
    section = checkpoint.config.get("sentence_transformers")
    in_section = section.get("activation_fn") if isinstance(section, dict) else None
    named = model.activation_fn or in_section or checkpoint.config.get("sbert_ce_default_activation_function")
    if (name := _class_name(str(named or "Sigmoid"))) not in ("Sigmoid", "Identity"):
        raise StartupError(f"{checkpoint.folder} puts its scores through {name}; supported are Sigmoid and Identity.")
    return name == "Sigmoid"


def _answer_ids(checkpoint: "Checkpoint", modules: list[_Module]) -> tuple[int, ...]:
    for module in modules:
        if module.kind == "LogitScore":
            file = _read(checkpoint, _LogitScoreFile, f"{module.path}/config.json", is_required=True)
            return (file.true_token_id,) if file.false_token_id is None else (file.true_token_id, file.false_token_id)
    tokenizer = msgspec.json.decode(checkpoint.read_tokenizer().json) if checkpoint.has_tokenizer else {}
    vocabulary = tokenizer.get("model", {}).get("vocab", {})
    if "yes" not in vocabulary or "no" not in vocabulary:
        raise StartupError(f"{checkpoint.folder} cannot rerank: it has no classifier, and no tokens for yes and no.")
    return vocabulary["yes"], vocabulary["no"]


def _check_decoder(checkpoint: "Checkpoint", pooling: Pooling) -> None:
    values = checkpoint.config
    if values.get("is_causal") is False or values.get("use_bidirectional_attention"):
        raise StartupError(
            f"{checkpoint.folder} is a decoder whose tokens see those after them, which is not supported."
        )
    if pooling.modes != ("lasttoken",):
        raise StartupError(
            f"{checkpoint.folder} is to be pooled by {' and '.join(pooling.modes)}, "
            "but a decoder can only be pooled at its last token."
        )


def _tokenizer_limit(checkpoint: "Checkpoint") -> int | None:
    """A tokenizer that has none says 1e30."""
    limit = checkpoint.read("tokenizer_config.json").get("model_max_length")
    return int(limit) if isinstance(limit, int | float) and 2 <= limit < 2**31 else None


def _read_modules(checkpoint: "Checkpoint") -> list[_Module]:
    if checkpoint.gguf:
        has_pooling = checkpoint.read(f"{GGUF_POOLING_FOLDER}/config.json")
        return [_Module("Pooling", GGUF_POOLING_FOLDER)] if has_pooling else []
    path = checkpoint.path_of("modules.json")
    if not os.path.lexists(path):
        return []
    try:
        modules = msgspec.convert(json.loads(path.read_bytes()), list[_Module])
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise StartupError(f"{fault_in(path, error)}.") from None
    for module in modules:
        if PurePosixPath(module.path).is_absolute() or ".." in PurePosixPath(module.path).parts:
            raise StartupError(f"{path} names the folder {module.path!r:.80}, which is outside the checkpoint.")
    return [module for module in modules if module.kind != "Dropout"]


def _check_order(checkpoint: "Checkpoint", modules: list[_Module]) -> None:
    if not _MODULE_ORDER.fullmatch("".join(f"{module.kind} " for module in modules)):
        raise StartupError(
            f"{checkpoint.path_of('modules.json')} lists {', '.join(module.kind for module in modules):.200}. "
            "Supported are Transformer, Pooling, any number of Dense, and Normalize, in this order."
        )


def _read(checkpoint: "Checkpoint", kind: type[SectionT], name: str, is_required: bool = False) -> SectionT:
    path, values = checkpoint.path_of(name), checkpoint.read(name)
    if is_required and not values:
        raise StartupError(f"{path} is missing or empty, but modules.json calls for it; copy the subfolders too.")
    return read_section(kind, values, path)


def _class_name(dotted: str) -> str:
    return dotted.rpartition(".")[2]
