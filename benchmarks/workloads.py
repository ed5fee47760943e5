"""Time the workloads of docs/performance.md against any OpenAI-compatible server that is running.

python benchmarks/workloads.py http://127.0.0.1:8000 decode prefill batch
"""

import argparse
import asyncio
import base64
import io
import time
from collections.abc import Awaitable
from pydoc_data.topics import topics
from random import Random
from typing import Any

import httpx
import numpy as np
from PIL import Image

ENGLISH = " ".join(word for _, topic in sorted(topics.items()) for word in topic.split())
# name: (users, fewest prompt tokens, most prompt tokens, output tokens)
RANDOM_PROMPTS = {
    "decode": (1, 16, 16, 192),
    "prefill": (1, 1024, 1024, 1),
    "long": (1, 4096, 4096, 256),
    "deep": (1, 12288, 12288, 256),
    "batch": (32, 32, 160, 96),
    "moe": (8, 256, 256, 64),
}
OTHERS = ("copy", "chat", "agent", "image", "image-again")


class Client:
    def __init__(self, http: httpx.AsyncClient, model: str, seed: int) -> None:
        self.http, self.model, self.rng = http, model, Random(seed)

    async def ask(self, num_tokens: int, **fields: Any) -> dict[str, Any]:
        sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "seed": 1, "ignore_eos": True}
        route = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
        response = await self.http.post(route, json={"model": self.model, "max_tokens": num_tokens} | sampling | fields)
        reply = response.raise_for_status().json()
        assert reply["usage"]["completion_tokens"] == num_tokens, reply["usage"]
        return reply["choices"][0]

    def english(self, length: int) -> str:
        return ENGLISH[self.rng.randrange(len(ENGLISH) - length) :][:length]

    async def talk(self, system: str, questions: list[str]) -> None:
        messages = [{"role": "system", "content": system}]
        for question in questions:
            messages.append({"role": "user", "content": question})
            answer = await self.ask(48, messages=messages)
            messages.append({"role": "assistant", "content": answer["message"]["content"]})

    async def run_tasks(self, system: str) -> None:
        """The history holds other words than the answers had, as it does when a client drops their thinking."""
        for num_turns in (3, 3, 3):
            history = [{"role": "system", "content": system}]
            for _ in range(num_turns):
                question = {"role": "user", "content": self.english(400)}
                await self.ask(16, messages=[*history, question])
                history += [question, {"role": "assistant", "content": self.english(60)}]

    def describe(self, url: str) -> Awaitable[object]:
        parts = [{"type": "text", "text": self.english(40)}, {"type": "image_url", "image_url": {"url": url}}]
        return self.ask(16, messages=[{"role": "user", "content": [*parts, {"type": "text", "text": "Describe it."}]}])

    async def prepare(self, name: str) -> list[Awaitable[object]]:
        """Do what the workload does not time, and return the calls that it does."""
        if name in RANDOM_PROMPTS:
            users, fewest, most, outputs = RANDOM_PROMPTS[name]
            prompts = [self.rng.choices(range(100, 10000), k=self.rng.randint(fewest, most)) for _ in range(users)]
            return [self.ask(outputs, prompt=prompt) for prompt in prompts]
        if name == "copy":
            text = self.english(1400)
            prompt = f"Original:\n{text}\n\nExact copy:\n{' '.join(text.split()[:25])}"
            await self.ask(1, prompt=prompt)
            return [self.ask(256, prompt=prompt, temperature=0)]
        if name == "chat":
            system = self.english(4000)
            return [self.talk(system, [f"Explain: {self.english(120)}" for _ in range(3)]) for _ in range(16)]
        if name == "agent":
            return [self.run_tasks(self.english(8000))]
        file, pixels = (
            io.BytesIO(),
            np.random.default_rng(self.rng.getrandbits(32)).integers(0, 256, (32, 32, 3), np.uint8),
        )
        Image.fromarray(pixels).resize((1024, 1024)).save(file, "JPEG")
        url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
        if name == "image-again":
            await self.describe(url)
        return [self.describe(url)]

    async def seconds(self, name: str) -> float:
        calls, start = await self.prepare(name), time.perf_counter()
        await asyncio.gather(*calls)
        return time.perf_counter() - start


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("workloads", nargs="+", choices=[*RANDOM_PROMPTS, *OTHERS])
    parser.add_argument("--model", default="m")
    parser.add_argument("--seed", type=int, default=0, help="use a new one on a server that has cached the last")
    args = parser.parse_args()
    async with httpx.AsyncClient(base_url=args.url, timeout=None, trust_env=False) as http:
        client = Client(http, args.model, args.seed)
        await client.ask(8, prompt=client.english(300))
        for name in args.workloads:
            print(f"{name}: {await client.seconds(name):.3f} s")


if __name__ == "__main__":
    asyncio.run(main())
