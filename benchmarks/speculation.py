"""What prompt lookup gains where an answer copies and costs where it does not, and what a draft model gains in a chat.

python benchmarks/speculation.py HuggingFaceTB/SmolLM2-135M-Instruct int8
python benchmarks/speculation.py HuggingFaceTB/SmolLM2-1.7B-Instruct int8 \\
    --draft-model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import statistics
import time
from dataclasses import replace
from typing import NamedTuple

from tokenizers import Tokenizer
from workloads import ENGLISH

from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.checkpoints.draft import with_draft
from whimbrel.core.request import Prompt, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Give me some tips for a job interview.",
    "Write a short email that asks my landlord to fix the heating.",
    "What is the difference between a virus and a bacterium?",
    "Plan a weekend in Rome for two people.",
    "A train goes 120 km in 1.5 hours. How far does it go in 4 hours?",
    "Tell me a story about a lighthouse keeper.",
    "How do I cook rice?",
]


class Answer(NamedTuple):
    token_ids: list[int]
    decode_seconds: float


def answer(engine: Engine, prompt: list[int], sampling: SamplingParams) -> Answer:
    engine.add(Request("r", Prompt(prompt), sampling))
    while not (pieces := engine.step()):
        pass
    start = time.perf_counter()
    while engine.has_work:
        pieces += engine.step()
    return Answer([token_id for piece in pieces for token_id in piece.token_ids], time.perf_counter() - start)


def chat_prompt(tokenizer: Tokenizer, question: str) -> list[int]:
    """In ChatML, which SmolLM2 and Qwen use."""
    return tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids


def time_lookup(engines: list[Engine], tokenizer: Tokenizer, args: argparse.Namespace) -> None:
    for name, temperature in (("quotation", 0.0), ("story", 0.9)):
        ratios = []
        for seed in range(args.pairs):  # in pairs, since a machine's speed drifts
            text = ENGLISH[20000 * seed :][:1200]
            quotation = f"Original:\n{text}\n\nExact copy:\n{' '.join(text.split()[:25])}"
            prompt = tokenizer.encode(quotation if name == "quotation" else "Once upon a time,").ids
            sampling = SamplingParams(temperature, args.tokens, ignore_eos=True, seed=seed)
            plain, guessing = (answer(engine, prompt, sampling) for engine in engines)
            ratios.append(plain.decode_seconds / guessing.decode_seconds)
        print(f"{name}: {statistics.median(ratios):.2f} times plain decoding ({min(ratios):.2f} to {max(ratios):.2f})")


def time_chat(engines: list[Engine], tokenizer: Tokenizer, args: argparse.Namespace) -> None:
    """From the first token to the last, which includes the draft model's reading of the prompt."""
    totals = [0.0, 0.0]
    for seed, question in enumerate(QUESTIONS[: args.pairs]):
        sampling = SamplingParams(args.temperature, args.tokens, seed=seed)
        plain, guessing = (answer(engine, chat_prompt(tokenizer, question), sampling) for engine in engines)
        assert guessing.token_ids == plain.token_ids
        totals = [totals[0] + plain.decode_seconds, totals[1] + guessing.decode_seconds]
        speed = (len(plain.token_ids) - 1) / plain.decode_seconds
        print(
            f"{plain.decode_seconds / guessing.decode_seconds:.2f} times {speed:.1f} tokens/s: {question}", flush=True
        )
    load = engines[1].load()
    print(
        f"chat: {totals[0] / totals[1]:.2f} times plain; {load.num_accepted_tokens} of {load.num_draft_tokens} "
        f"guesses were right, and of the model's {load.num_model_accepted_tokens} of {load.num_model_draft_tokens}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("quantization", nargs="?")
    parser.add_argument("--draft-model")
    parser.add_argument("--chat", action="store_true", help="answer questions, as is done with a draft model")
    parser.add_argument("--temperature", type=float, default=0.0, help="of those answers")
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--pairs", type=int, default=len(QUESTIONS))
    args = parser.parse_args()
    checkpoint = open_checkpoint(args.model)
    if args.draft_model:
        checkpoint = with_draft(checkpoint, args.draft_model)
    tokenizer = Tokenizer.from_buffer(checkpoint.read_tokenizer().json)
    settings = EngineSettings(quantization=args.quantization, kv_cache_memory=2**29)
    engines = [Engine(checkpoint, replace(settings, speculation=mode)) for mode in ("off", "auto")]
    (time_chat if args.chat or args.draft_model else time_lookup)(engines, tokenizer, args)


if __name__ == "__main__":
    main()
