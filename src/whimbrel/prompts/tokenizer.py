"""A checkpoint's tokenizer, as transformers builds it.

transformers does not take tokenizer.json as it stands, and asking it imports torch: seconds, and some 600 MB.
So what it built is kept on disk, and a second start of a text model needs only the `tokenizers` library.
"""

import json
import os
import secrets
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash
from tokenizers import Tokenizer

from whimbrel.core.checkpoint import Checkpoint
from whimbrel.core.errors import StartupError
from whimbrel.core.store import cache_folder, content_digest

_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_OTHER_INPUTS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(Path(checkpoint.folder, name).exists() for name in _VOCABULARIES)


class CheckpointTokenizer:
    backend: Tokenizer
    special_tokens: dict[str, str]  # bos_token and the like, for chat templates

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        try:
            file = cache_folder() / "tokenizers" / self._name()
        except OSError as error:
            raise self._unreadable(error) from None
        if not self._recall(file):
            self.backend = self.in_transformers.backend_tokenizer
            self.special_tokens = dict(self.in_transformers.special_tokens_map)
            self._remember(file)
            del self.in_transformers  # whoever asks for it gets another, since calling it reconfigures its backend

    @cached_property
    def in_transformers(self) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        # A family that transformers lacks names a class of its own, whose code is never run.
        maker = AutoTokenizer if self._checkpoint.family.in_transformers else PreTrainedTokenizerFast
        try:
            return maker.from_pretrained(self._checkpoint.folder, trust_remote_code=False)
        except Exception as error:  # each file format fails in a way of its own
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> StartupError:
        return StartupError(f"The tokenizer in {self._checkpoint.folder} cannot be read ({error}); download it again.")

    def _name(self) -> str:
        folder = Path(self._checkpoint.folder)
        files = [folder / name for name in (*_VOCABULARIES, *_OTHER_INPUTS) if (folder / name).exists()]
        inputs = [content_digest(files), version("transformers"), version("tokenizers")]
        return xxhash.xxh3_128_hexdigest(" ".join(inputs).encode())

    def _recall(self, file: Path) -> bool:
        """The file holds a checksum, the special tokens and the backend, on a line each."""
        try:
            checksum, _, content = file.read_bytes().partition(b"\n")
        except OSError:
            return False
        if checksum != xxhash.xxh3_128_hexdigest(content).encode():
            return False
        special_tokens, _, backend = content.partition(b"\n")
        self.special_tokens, self.backend = json.loads(special_tokens), Tokenizer.from_buffer(backend)
        return True

    def _remember(self, file: Path) -> None:
        content = f"{json.dumps(self.special_tokens)}\n{self.backend.to_str()}".encode()
        draft = file.with_suffix(f".{secrets.token_hex(4)}")
        with suppress(OSError):  # without the file, the next start asks transformers again
            file.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(xxhash.xxh3_128_hexdigest(content).encode() + b"\n" + content)
                os.replace(draft, file)
            finally:
                draft.unlink(missing_ok=True)
