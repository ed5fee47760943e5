"""Tokens that tokenizers call special, though they are content: a client may type them, and an answer shows them."""

import re

_TAG = re.compile(
    r"</?(ref|box|quad|point)>"  # MiniCPM-V, InternVL, Qwen-VL
    r"|<\|(object_ref|box|quad)_(start|end)\|>"  # Qwen2-VL and later
    r"|<\|(begin|end)_of_box\|>"  # GLM-V
    r"|<\|/?(ref|det|grounding)\|>"  # DeepSeek's vision models
    r"|<\|LOC_\w+\|>|<loc_?\d+>|<seg\d+>"  # places on a page or in a picture
    r"|<([efluxs]cel|nl|[cr]hed|srow)>"  # cells of a table, in OCR models
)


def is_content_tag(token: str) -> bool:
    return bool(_TAG.fullmatch(token))
