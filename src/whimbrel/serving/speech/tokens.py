"""The special tokens of a Whisper checkpoint, and the prompts that are made of them."""

from collections.abc import Sequence
from typing import Any

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.request import TimestampRules
from whimbrel.serving.speech.languages import LANGUAGE_NAMES, language_code

_MULTILINGUAL_VOCAB_SIZE = 51865  # an English-only model has the languages' tokens too, but was not trained on them
_MAX_FIRST_TIMESTAMP = 50  # a second


class SpeechTokens:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Any) -> None:
        """`tokenizer` is a `tokenizers.Tokenizer`. Raises StartupError."""
        if tokenizer is None:
            raise StartupError(f"{checkpoint.folder} has no tokenizer; name the original model with --tokenizer.")
        self._tokenizer = tokenizer
        self.start_id = self._find("startoftranscript")
        self.end_id = self._find("endoftext")
        self.no_speech_id = self._find("nospeech", "nocaptions")
        self.first_timestamp_id = self._find("notimestamps") + 1
        self._previous_id = self._find("startofprev")
        self._task_ids = {task: self._find(task) for task in ("transcribe", "translate")}
        vocab_size = checkpoint.text_config.vocab_size
        if vocab_size - self.first_timestamp_id != 1501:  # one for every 20 ms of a window, and its end
            raise StartupError(
                f"The tokenizer of {checkpoint.folder} is not for a model of {vocab_size} tokens; "
                "name the original model with --tokenizer."
            )
        self.is_multilingual = vocab_size >= _MULTILINGUAL_VOCAB_SIZE
        found = {code: tokenizer.token_to_id(f"<|{code}|>") for code in LANGUAGE_NAMES}
        self.language_ids = {code: token_id for code, token_id in found.items() if token_id is not None}
        suppressed = [each for each in checkpoint.suppressed_token_ids if 0 <= each < self.end_id]
        self.rules = TimestampRules(self.end_id, self.first_timestamp_id, _MAX_FIRST_TIMESTAMP, suppressed)

    def language(self, given: str | None, translates: bool) -> str | None:
        """Its code, or None if it is to be detected. Raises RequestError."""
        code = language_code(given or "")
        is_open = code in ("", "auto")
        if not is_open and code not in self.language_ids:
            known = ", ".join(self.language_ids)
            raise RequestError(f"The model does not know the language {given!r:.60}; it has {known}.", "language")
        if self.is_multilingual:
            return None if is_open else code
        if translates:
            raise RequestError("The model knows only English, so it cannot translate; use a multilingual one.", "model")
        if not is_open and code != "en":
            raise RequestError(f"The model knows only English, not {LANGUAGE_NAMES[code].title()}.", "language")
        return "en"

    def opening(self, previous_ids: Sequence[int]) -> list[int]:
        """A prompt up to the token after which the model names the language, or says that nobody speaks."""
        return [self._previous_id, *previous_ids, self.start_id] if previous_ids else [self.start_id]

    def task(self, language: str, translates: bool) -> list[int]:
        """The rest of a prompt."""
        if not self.is_multilingual:
            return []
        return [self.language_ids[language], self._task_ids["translate" if translates else "transcribe"]]

    def encode(self, text: str) -> list[int]:
        """Past the added tokens, so that a caller's "<|fr|>" stays text."""
        words = self._tokenizer.pre_tokenizer.pre_tokenize_str(text)
        return [token.id for word, _ in words for token in self._tokenizer.model.tokenize(word)]

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode([token_id for token_id in token_ids if token_id < self.end_id])

    def _find(self, *names: str) -> int:
        for name in names:
            if (token_id := self._tokenizer.token_to_id(f"<|{name}|>")) is not None:
                return token_id
        raise StartupError(f"The tokenizer has no <|{names[0]}|>; name the original model with --tokenizer.")
