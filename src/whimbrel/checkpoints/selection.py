"""Choose a model's files from a listing of a repository or a folder, by their names alone."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath

from whimbrel.core.errors import StartupError

_DESCRIPTIONS = (".json", ".jinja", ".txt", ".model")
_DEFAULT_TAGS = ("Q4_K_M", "Q4_0")  # as llama.cpp's, so that a bare repository means the same file there
_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf|\.safetensors)", re.IGNORECASE)
_TYPE = re.compile(r"(?<![a-z0-9])(?:ud-)?(?:[it]?q|bf|fp?|mxfp|nvfp)(?P<bits>\d+)(?:_[a-z0-9]+)*(?![a-z0-9])")
_NOT_A_MODEL = re.compile(r"mmproj|^imatrix|imatrix(_\w+)?\.gguf$|^mtp-")
_MAX_LISTED = 20


@dataclass(frozen=True)
class Selection:
    """Paths within the listing. A GGUF describes itself, so it has no `descriptions`."""

    descriptions: tuple[str, ...] = ()
    safetensors: tuple[str, ...] = ()
    gguf: tuple[str, ...] = ()
    mmproj: str | None = None

    @property
    def weights(self) -> list[str]:
        return [*self.safetensors, *self.gguf, *filter(None, [self.mmproj])]

    @property
    def files(self) -> list[str]:
        return [*self.descriptions, *self.weights]


def is_gguf_source(listing: Collection[str]) -> bool:
    """Many GGUF repositories also hold the original's config.json, and some checkpoints come with a GGUF."""
    is_checkpoint = "config.json" in listing and _safetensors(listing)
    return not is_checkpoint and bool(gguf_models(listing))


def select_checkpoint(source: str, listing: Collection[str], with_weights: bool) -> Selection:
    if "config.json" not in listing:
        raise StartupError(f"{source} has neither a config.json nor a GGUF file, so it is no model that can be run.")
    descriptions = tuple(path for path in listing if path.endswith(_DESCRIPTIONS) and not path.startswith("onnx/"))
    if not with_weights:
        return Selection(descriptions)
    if not (weights := _safetensors(listing)):
        raise StartupError(f"{source} has no .safetensors or .gguf file; other weight formats are not read.")
    dense_modules = sorted(path for path in listing if re.fullmatch(r"\d+_Dense/model\.safetensors", path))
    return Selection(descriptions, (*weights, *dense_modules))


def gguf_models(listing: Collection[str]) -> list[str]:
    """One path a model: of a split, the first part."""
    paths = [path for path in listing if _is_gguf(path) and not _NOT_A_MODEL.search(_file_name(path))]
    return sorted({split_parts(path)[0] for path in paths})


def split_parts(path: str) -> tuple[str, ...]:
    """Every part of the split that `path` belongs to, whether or not they exist."""
    split = _SPLIT.fullmatch(path)
    if not split or not int(split["count"]):
        return (path,)
    numbers = range(1, int(split["count"]) + 1)
    return tuple(f"{split['stem']}-{number:05}-of-{split['count']}{split['suffix']}" for number in numbers)


def select_gguf(source: str, listing: Collection[str], tag: str | None) -> str:
    """`tag` is a type such as Q4_K_M, or a file's name. Without one, the default type is chosen."""
    models = gguf_models(listing)
    if not models:
        raise StartupError(f"{source} has no GGUF model; name it without ':{tag}' if it holds safetensors.")
    if tag is None:
        defaults = (model for default in _DEFAULT_TAGS for model in _with_tag(models, default))
        return next(defaults, models[0])
    matches = files_named(listing, tag) if _is_gguf(tag) else _with_tag(models, tag)
    if not matches:
        raise StartupError(f"{source} has no {tag}. It has {enumerated(models)}.")
    return matches[0]


def tag_of(listing: Collection[str], model: str) -> str:
    """What `select_gguf` finds this model by: its type, or its path if the type would find another."""
    tags = [found[0].upper() for found in _TYPE.finditer(_without_suffix(model))]
    is_found = tags and _with_tag(gguf_models(listing), tags[-1])[:1] == [model]
    return tags[-1] if is_found else model


def files_named(listing: Collection[str], name: str) -> list[str]:
    """The file at that very path, or else those of that name in any folder and any case."""
    if name in listing:
        return [name]
    return sorted(path for path in listing if name.lower() in (path.lower(), _file_name(path)))


def projectors(listing: Collection[str]) -> list[str]:
    return sorted(path for path in listing if _is_gguf(path) and "mmproj" in _file_name(path))


def select_projector(listing: Collection[str], model: str) -> str | None:
    """The model's mmproj: the deepest on its path, and of those the nearest in bits.

    Where different models share a folder, only an mmproj that bears this one's name is taken for its own.
    """
    folders = PurePosixPath(model).parents
    candidates = [path for path in projectors(listing) if PurePosixPath(path).parent in folders]
    namesakes = [path for path in candidates if _model_name(path) == _model_name(model)]
    is_alone = all(_model_name(other) == _model_name(model) for other in gguf_models(listing))
    if namesakes or not is_alone:
        candidates = namesakes
    return min(candidates, key=lambda path: (-path.count("/"), abs(_bits(path) - _bits(model))), default=None)


def enumerated(paths: list[str]) -> str:
    more = f" and {len(paths) - _MAX_LISTED} more" if len(paths) > _MAX_LISTED else ""
    return ", ".join(paths[:_MAX_LISTED]) + more


def _safetensors(listing: Collection[str]) -> tuple[str, ...]:
    """Some repositories hold their weights a second time, in a subfolder or as consolidated.safetensors."""
    found = [path for path in listing if path.endswith(".safetensors") and "/" not in path]
    usual = [path for path in found if path.startswith("model")]
    return tuple(sorted({part for path in usual or found for part in split_parts(path)}))


def _with_tag(models: list[str], tag: str) -> list[str]:
    """Shortest first, so that Q4_K_M finds UD-Q4_K_M only where there is no plain one. F16 does not find BF16."""
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}[-./]", re.IGNORECASE)
    return sorted(filter(pattern.search, models), key=lambda path: len(_without_suffix(path)))


def _is_gguf(path: str) -> bool:
    # macOS leaves a hidden file beside each that it copies.
    return path.lower().endswith(".gguf") and not _file_name(path).startswith(".")


def _file_name(path: str) -> str:
    return PurePosixPath(path).name.lower()


def _without_suffix(path: str) -> str:
    name = _file_name(path)
    split = _SPLIT.fullmatch(name)
    return split["stem"] if split else name.removesuffix(".gguf")


def _model_name(path: str) -> str:
    """What the files of one model have in common: their name without its type and punctuation."""
    return re.sub(r"mmproj|[\W_]", "", _TYPE.sub("", _without_suffix(path)))


def _bits(path: str) -> int:
    types = _TYPE.findall(_without_suffix(path))
    return int(types[-1]) if types else 16
