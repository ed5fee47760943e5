"""The logprobs of an answer's tokens, in the form that chat completions, Responses and Ollama share."""

from msgspec import Struct

from whimbrel.replies.vocabulary import Vocabulary
from whimbrel.serving.events import Update


# Without the collector's bookkeeping, since a reply may have millions.
class TopLogprob(Struct, gc=False):
    token: str
    logprob: float
    bytes: tuple[int, ...]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


def token_logprobs(update: Update, vocabulary: Vocabulary) -> list[TokenLogprob]:
    """Empty if the request wants none."""
    if update.logprobs is None:
        return []
    name, spell = vocabulary.name, vocabulary.spell
    listed = []
    for token_id, entry in zip(update.token_ids, update.logprobs, strict=True):
        likeliest = zip(entry.top_token_ids, entry.top_logprobs, strict=True)
        top = [TopLogprob(name(top_id), logprob, tuple(spell(top_id))) for top_id, logprob in likeliest]
        listed.append(TokenLogprob(name(token_id), entry.logprob, tuple(spell(token_id)), top))
    return listed
