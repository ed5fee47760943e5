"""Interleaved conversations about photographs, through `whimbrel serve` with real workers.

    python benchmarks/routing_conversations.py

It needs the extra [test]. "one-cache" is a single worker whose cache holds everything: the most that can be cached.
"""

import argparse
import asyncio
import base64
import io
import random
import re
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import openai
import skimage.data
from PIL import Image

PHOTOGRAPHS = ["astronaut", "coffee", "chelsea", "rocket", "camera", "coins"]
QUESTIONS = [
    "Describe this picture.",
    "Which colours stand out, and where?",
    "What is in the background?",
    "Suggest a title for it.",
]
NUM_CLIENTS = 2
SETUPS = {
    "kv": ["--num-workers", "2"],
    "round-robin": ["--num-workers", "2", "--router-policy", "round-robin"],
    "one-cache": [],
}


@contextmanager
def serving(model, *flags):
    """Yield the server's process and its URL."""
    command = [sys.executable, "-m", "whimbrel.cli", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, next(found[1] for line in server.stdout if (found := re.match(r"Ready +(\S+)", line)))
        finally:
            server.terminate()


def image_part(name):
    file = io.BytesIO()
    Image.fromarray(getattr(skimage.data, name)()).save(file, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


async def converse(url, model, seed):
    """Each free client takes the next turn of a conversation drawn at random from those not waiting for an answer."""
    client, rng = openai.AsyncOpenAI(base_url=url, api_key="none"), random.Random(seed)
    idle = [([], image_part(name)) for name in PHOTOGRAPHS]
    waits, usages = [], []

    async def take_turns():
        while idle:
            messages, image = idle.pop(rng.randrange(len(idle)))
            question = {"type": "text", "text": QUESTIONS[len(messages) // 2]}
            messages.append({"role": "user", "content": [question] if messages else [image, question]})
            began, answer = time.perf_counter(), ""
            options = {"max_tokens": 24, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
            async for chunk in await client.chat.completions.create(model=model, messages=messages, **options):
                if chunk.choices and (text := chunk.choices[0].delta.content):
                    if not answer:
                        waits.append(time.perf_counter() - began)
                    answer += text
            usages.append(chunk.usage)
            messages.append({"role": "assistant", "content": answer.strip()})
            if len(messages) < 2 * len(QUESTIONS):
                idle.append((messages, image))

    async with client:
        await asyncio.gather(*(take_turns() for _ in range(NUM_CLIENTS)))
    num_cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
    return statistics.mean(waits), num_cached, sum(usage.prompt_tokens for usage in usages)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--seed", type=int, default=0)
    args, server_flags = parser.parse_known_args()
    print("| Setup | Mean time to first token, s | Cached prompt tokens |\n|---|---|---|")
    for name in args.setups:
        with serving(args.model, *SETUPS[name], *server_flags) as (_, url):
            wait, num_cached, num_tokens = asyncio.run(converse(url, args.model, args.seed))
        print(f"| {name} | {wait:.2f} | {num_cached} of {num_tokens} ({num_cached / num_tokens:.1%}) |", flush=True)


if __name__ == "__main__":
    main()
