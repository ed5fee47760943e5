"""Make a tokenizer.json for a checkpoint that is older than that file. transformers does it once, and it is kept."""

import json
import os
import tempfile
from pathlib import Path

from whimbrel.checkpoints.files import fault_in, read_json
from whimbrel.core.errors import StartupError
from whimbrel.system.cache_folder import content_digest, disk_cached

OLD_VOCABULARIES = ("vocab.json", "tokenizer.model", "vocab.txt", "sentencepiece.bpe.model")
_INPUTS = (*OLD_VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_FORMAT_VERSION = 1


def converted(folder: Path, class_name: str | None) -> bytes:
    files = [folder / name for name in _INPUTS if os.path.lexists(folder / name)]
    try:
        question = f"converted tokenizer {_FORMAT_VERSION} {class_name} {content_digest(files)}"
        return disk_cached(question, lambda: _convert(folder, files, class_name))
    except OSError as error:
        raise StartupError(f"{fault_in(Path(error.filename or folder), error)}.") from None


def _convert(folder: Path, files: list[Path], class_name: str | None) -> bytes:
    is_byte_level = folder / "vocab.json" in files
    if is_byte_level and folder / "merges.txt" not in files:
        raise StartupError(f"{folder} has vocab.json but neither tokenizer.json nor merges.txt; copy one of them in.")
    import transformers

    # A class that transformers lacks is the checkpoint's own, whose code is never run.
    is_known = class_name and class_name.endswith("Tokenizer") and class_name != "PreTrainedTokenizer"
    usual = transformers.Qwen2Tokenizer if is_byte_level else transformers.LlamaTokenizer
    maker = getattr(transformers, str(class_name), usual) if is_known else usual
    with tempfile.TemporaryDirectory() as copy:
        for file in files:
            Path(copy, file.name).write_bytes(_plain_content(file))
        try:
            return maker.from_pretrained(copy, trust_remote_code=False).backend_tokenizer.to_str().encode()
        except Exception as error:  # each file format fails in a way of its own
            raise StartupError(f"{fault_in(files[0], error)}.") from None


def _plain_content(file: Path) -> bytes:
    """transformers takes no byte order mark."""
    if file.suffix == ".json":
        return json.dumps(read_json(file)).encode()
    return file.read_text("utf-8-sig", "replace").encode() if file.suffix == ".txt" else file.read_bytes()
