"""Whisper in Whimbrel and in CTranslate2, at the same precision: speed and word errors.

    pip install ctranslate2
    python benchmarks/speech.py [--model openai/whisper-tiny] [--precisions float32 int8]

espeak-ng speaks the clips, each of which fits one window. Both engines decode greedily, with timestamps and a given
language, and are timed from samples to text. CTranslate2 gets the faster of its two ways to use several cores.
Exits with 1 if Whimbrel is less than 1.3 times as fast anywhere, or makes more word errors.
"""

import argparse
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import ctranslate2
import numpy as np
from tokenizers import Tokenizer

from whimbrel import LLM
from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.prompts.media.audio import decode_audio
from whimbrel.prompts.transforms.mel import whisper_log_mel
from whimbrel.system.machine import usable_threads

TARGET = 1.3
RATE = 16000
GREEDY = 1e-6  # at 0 Whimbrel would try a poor window again, which CTranslate2 leaves to its caller
WHO = ["My brother", "The teacher", "An old friend", "Our neighbor", "The young doctor", "Her father", "The manager"]
DID = ["found", "painted", "carried", "wanted", "opened", "remembered", "delivered", "borrowed"]
WHAT = ["a small table", "the yellow box", "a heavy basket", "the second letter", "a beautiful picture", "the computer"]
WHERE = ["near the river", "in the morning", "after dinner", "at the station", "before the meeting", "in the garden"]

Transcribe = Callable[[Sequence[np.ndarray]], list[str]]


def make_clips(count: int) -> tuple[list[str], list[np.ndarray]]:
    choose = random.Random(0).choice
    texts = [" ".join(" ".join(map(choose, (WHO, DID, WHAT, WHERE))) + "." for _ in range(7)) for _ in range(count)]
    command = ["espeak-ng", "-v", "en-us", "-s", "150", "--stdout"]
    files = [subprocess.run([*command, text], capture_output=True, check=True).stdout for text in texts]
    clips = [decode_audio(file, RATE, 29.9, lambda: None) for file in files]
    return texts, [(np.rint(clip * 2**15).clip(-(2**15), 2**15 - 1) / 2**15).astype(np.float32) for clip in clips]


def word_errors(said: str, heard: str) -> int:
    """Words that were changed, left out or added."""
    wanted, found = (re.findall(r"[\w']+", text.lower()) for text in (said, heard))
    row = list(range(len(found) + 1))
    for index, word in enumerate(wanted, 1):
        above, row = row, [index]
        for place, other in enumerate(found):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1]


def whimbrel_texts(llm: LLM, clips: Sequence[np.ndarray]) -> list[str]:
    return [each.text for each in llm.transcribe(list(clips), False, language="en", temperature=GREEDY, seed=0)]


def open_peer(folder: str, converted: str, precision: str, num_replicas: int, num_threads: int) -> Transcribe:
    model = ctranslate2.models.Whisper(
        converted, compute_type=precision, inter_threads=num_replicas, intra_threads=num_threads // num_replicas
    )
    tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    end_id = tokenizer.token_to_id("<|endoftext|>")
    prompt = ["<|startoftranscript|>", *(["<|en|>", "<|transcribe|>"] if model.is_multilingual else [])]

    def one_batch(clips: Sequence[np.ndarray]) -> list[str]:
        features = np.ascontiguousarray([whisper_log_mel(clip, model.n_mels).T for clip in clips])
        batch = ctranslate2.StorageView.from_array(features)
        results = model.generate(batch, [prompt] * len(clips), beam_size=1, return_scores=True)
        return [tokenizer.decode([each for each in result.sequences_ids[0] if each < end_id]) for result in results]

    def transcribe(clips: Sequence[np.ndarray]) -> list[str]:
        size = -(-len(clips) // num_replicas)
        with ThreadPoolExecutor(num_replicas) as pool:
            batches = pool.map(one_batch, [clips[start : start + size] for start in range(0, len(clips), size)])
            return [text for batch in batches for text in batch]

    return transcribe


def measure(
    engines: dict[str, Transcribe], clips: list[np.ndarray], batch_size: int, first_round: int, num_rounds: int
) -> dict[str, tuple[float, list[str]]]:
    """Each engine's best time, and its texts of all rounds. The engines alternate, so a slow spell meets them all."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    texts: dict[str, list[str]] = {name: [] for name in engines}
    for number in range(first_round, first_round + num_rounds):
        fresh = [np.pad(clip, (number, 0)) for clip in clips]  # which no cache has seen
        for name, transcribe in engines.items():
            started_at = time.perf_counter()
            for start in range(0, len(fresh), batch_size):
                texts[name] += transcribe(fresh[start : start + batch_size])
            times[name].append(time.perf_counter() - started_at)
    return {name: (min(times[name]), texts[name]) for name in engines}


def compare(args: argparse.Namespace, folder: str, converted: str, precision: str) -> bool:
    said, clips = make_clips(args.clips)
    options = {"quantization": "int8"} if precision == "int8" else {"dtype": "float32"}
    meets_target = True
    with LLM(folder, threads=args.threads, **options) as llm:
        engines = {
            "Whimbrel": partial(whimbrel_texts, llm),
            "CTranslate2": open_peer(folder, converted, precision, 1, args.threads),
        }
        replicas = {
            "CTranslate2, a replica a core": open_peer(folder, converted, precision, args.threads, args.threads)
        }
        measure(engines | replicas, clips[:2], 2, 0, 1)
        workloads = [("one at a time", engines, 4, 1), (f"{len(clips)} together", engines | replicas, None, len(clips))]
        for place, (workload, entrants, count, batch_size) in enumerate(workloads):
            results = measure(entrants, clips[:count], batch_size, 1 + place * args.rounds, args.rounds)
            references = said[:count] * args.rounds
            errors = {name: sum(map(word_errors, references, texts)) for name, (_, texts) in results.items()}
            audio_seconds, num_words = sum(map(len, clips[:count])) / RATE, len(" ".join(references).split())
            print(f"{precision}, {workload}")
            for name, (seconds, _) in results.items():
                speed = f"{seconds:6.2f} s {audio_seconds / seconds:6.1f} x real time"
                print(f"  {name:<30} {speed} {errors[name]:4} errors in {num_words} words")
            ours, _ = results.pop("Whimbrel")
            fastest = min(results, key=lambda name: results[name][0])
            print(f"  Whimbrel is {results[fastest][0] / ours:.2f} times as fast", flush=True)
            meets_target &= results[fastest][0] >= TARGET * ours and errors["Whimbrel"] <= errors[fastest]
    return meets_target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--precisions", nargs="+", choices=["float32", "int8"], default=["float32", "int8"])
    parser.add_argument("--threads", type=int, default=usable_threads())
    parser.add_argument("--clips", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--converted", help="folder in which to keep CTranslate2's copy of the model between runs")
    args = parser.parse_args()
    folder = open_checkpoint(args.model).folder
    with tempfile.TemporaryDirectory() as scratch:
        converted = args.converted or f"{scratch}/model"
        if not Path(converted).exists():
            ctranslate2.converters.TransformersConverter(folder).convert(converted)
        verdicts = [compare(args, folder, converted, precision) for precision in args.precisions]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
