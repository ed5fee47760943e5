"""From logits to tokens: draws, penalties and grammars."""
