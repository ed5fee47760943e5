"""A checkpoint's tokenizer, as transformers builds it.

transformers does not take tokenizer.json as it stands, and asking it imports torch: seconds, and some 600 MB.
So what it built is kept on disk, and a second start of a text model needs only the `tokenizers` library.
"""

import codecs
import json
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from whimbrel.checkpoints.checkpoint import Checkpoint, read_json
from whimbrel.core.errors import StartupError
from whimbrel.system.cache_folder import content_digest, disk_cached

_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_OTHER_INPUTS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(Path(checkpoint.folder, name).exists() for name in _VOCABULARIES)


class CheckpointTokenizer:
    backend: Tokenizer
    special_tokens: dict[str, str]  # bos_token and the like, for chat templates

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        folder = Path(checkpoint.folder)
        try:
            digest = content_digest(
                [folder / name for name in (*_VOCABULARIES, *_OTHER_INPUTS) if (folder / name).exists()]
            )
        except OSError as error:
            raise self._unreadable(error) from None
        built = disk_cached(f"tokenizer {digest} {version('transformers')} {version('tokenizers')}", self._build)
        special_tokens, _, backend = built.partition(b"\n")
        self.special_tokens, self.backend = json.loads(special_tokens), Tokenizer.from_buffer(backend)

    @cached_property
    def in_transformers(self) -> Any:
        from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedTokenizerFast

        # A family that transformers lacks names a class of its own, whose code is never run.
        maker = AutoTokenizer if self._checkpoint.config["model_type"] in CONFIG_MAPPING else PreTrainedTokenizerFast
        try:
            return maker.from_pretrained(self._checkpoint.folder, trust_remote_code=False)
        except Exception as error:  # each file format fails in a way of its own
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> StartupError:
        for path in (Path(self._checkpoint.folder, name) for name in (*_VOCABULARIES, *_OTHER_INPUTS)):
            if path.suffix == ".json" and path.exists():  # transformers does not say which file it failed on
                read_json(path)
                if path.read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                    return StartupError(f"{path} starts with a byte order mark; save it as plain UTF-8.")
        return StartupError(f"The tokenizer in {self._checkpoint.folder} cannot be read ({error}); download it again.")

    def _build(self) -> bytes:
        tokenizer = self.in_transformers
        return f"{json.dumps(dict(tokenizer.special_tokens_map))}\n{tokenizer.backend_tokenizer.to_str()}".encode()
