"""Whisper's rules for a transcript with timestamps. One of them compares logits, so a mask cannot stand for them."""

from collections.abc import Sequence

import numpy as np

from whimbrel.core.request import TimestampRules


def apply_rules(rules: TimestampRules, logits: np.ndarray, output_ids: Sequence[int]) -> None:
    """Ban, in place, the tokens that may not follow. A transcript is `<|start|> text <|end|>`, again and again."""
    first = rules.first_timestamp_id
    others, timestamps = logits[:first], logits[first:]
    others[rules.end_id + 1 :] = -np.inf
    others[rules.suppressed_ids] = -np.inf
    if not output_ids:
        others[:] = -np.inf
        timestamps[rules.max_first_timestamp + 1 :] = -np.inf
        return
    is_after_timestamp = output_ids[-1] >= first
    if is_after_timestamp and (len(output_ids) == 1 or output_ids[-2] >= first):  # a segment has just begun
        timestamps[:] = -np.inf
        return
    latest = next((token_id for token_id in reversed(output_ids) if token_id >= first), first) - first
    if is_after_timestamp:  # a segment has ended, and the next may begin at once
        others[: rules.end_id] = -np.inf
        timestamps[:latest] = -np.inf
    else:
        timestamps[: latest + 1] = -np.inf
    if _outweigh(timestamps, float(others.max())):
        others[:] = -np.inf


def _outweigh(timestamps: np.ndarray, best_other: float) -> bool:
    """Whether all of them together are likelier than any one other token."""
    top = float(timestamps.max())
    return top > -np.inf and top + np.log(np.exp(timestamps - top).sum()) > best_other
