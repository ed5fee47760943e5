"""What prompt lookup gains where an answer copies, and what it costs where it does not.

python benchmarks/speculation.py HuggingFaceTB/SmolLM2-135M-Instruct int8
"""

import statistics
import sys
import time
from pathlib import Path

from tokenizers import Tokenizer
from workloads import ENGLISH

from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.core.request import Prompt, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine

NUM_TOKENS, NUM_PAIRS = 192, 9


def decode_seconds(engine: Engine, prompt: list[int], temperature: float, seed: int) -> float:
    engine.add(Request("r", Prompt(prompt), SamplingParams(temperature, NUM_TOKENS, ignore_eos=True, seed=seed)))
    while not engine.step():
        pass
    start = time.perf_counter()
    while engine.has_work:
        engine.step()
    return time.perf_counter() - start


def main(model: str, quantization: str | None = None) -> None:
    checkpoint = open_checkpoint(model)
    tokenizer = Tokenizer.from_file(str(Path(checkpoint.folder, "tokenizer.json")))
    engines = [
        Engine(checkpoint, EngineSettings(quantization=quantization, speculation=mode)) for mode in ("off", "auto")
    ]
    for name, temperature in (("quotation", 0.0), ("story", 0.9)):
        ratios = []
        for seed in range(NUM_PAIRS):  # in pairs, since a machine's speed drifts
            text = ENGLISH[20000 * seed :][:1200]
            quotation = f"Original:\n{text}\n\nExact copy:\n{' '.join(text.split()[:25])}"
            prompt = tokenizer.encode(quotation if name == "quotation" else "Once upon a time,").ids
            plain, guessing = (decode_seconds(engine, prompt, temperature, seed) for engine in engines)
            ratios.append(plain / guessing)
        print(f"{name}: {statistics.median(ratios):.2f} times plain decoding ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
