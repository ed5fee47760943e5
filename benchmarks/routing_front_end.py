"""What a request, a streamed token and an image cost the front end in processor time, which says where it saturates.

python benchmarks/routing_front_end.py
"""

import asyncio
import time

import openai
import psutil
from routing_conversations import PHOTOGRAPHS, image_part, serving

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


async def measure(process, url):
    client = openai.AsyncOpenAI(base_url=url, api_key="none")

    async def ask(content, max_tokens=1):
        messages, options = [{"role": "user", "content": content}], {"stream": True, "extra_body": {"ignore_eos": True}}
        async for _ in await client.chat.completions.create(
            model=MODEL, messages=messages, max_tokens=max_tokens, **options
        ):
            pass

    async def report(label, count, num_at_once, rounds):
        before = cpu_seconds(process)
        for content, max_tokens in rounds:
            await asyncio.gather(*(ask(content, max_tokens) for _ in range(num_at_once)))
        seconds = (cpu_seconds(process) - before) / count
        print(f"| {label} | {1000 * seconds:.2f} | {1 / seconds:,.0f} |", flush=True)

    print("| Work | Processor time, ms | A second, on one core |\n|---|---|---|")
    long, images = "word " * 1000, [[image_part(name)] for name in PHOTOGRAPHS]
    async with client:
        await asyncio.gather(ask(long), ask(images[0]))  # fills the caches, so that the workers keep up
        await report("A short chat request", 200, 8, [("Hello", 1)] * 25)
        await report("A request of 1,000 tokens", 80, 8, [(long, 1)] * 10)
        await report("A streamed token, 16 streams", 16 * 200, 16, [("Hello", 200)])
        await report("A request with a new photograph, low detail", 5, 1, [(image, 1) for image in images[1:]])
    before = cpu_seconds(process), sum(map(cpu_seconds, process.children()))
    time.sleep(5)
    idle = cpu_seconds(process) - before[0], sum(map(cpu_seconds, process.children())) - before[1]
    print(f"Idle: the front end uses {idle[0] / 5:.1%} of a core, and both workers together {idle[1] / 5:.1%}.")


if __name__ == "__main__":
    with serving(MODEL, "--num-workers", "2") as (server, url):
        asyncio.run(measure(psutil.Process(server.pid), url))
