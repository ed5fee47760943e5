"""What a schema costs in decode speed: python benchmarks/grammar_cost.py [MODEL]

Each seeded answer is made with and without the schema, in turn, to the same length. The figure is the median ratio.
"""

import statistics
import sys
import time
from dataclasses import replace

from whimbrel import LLM, SamplingParams

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
BIRD = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "habitat": {"type": "string"}, "wingspan_cm": {"type": "integer"}},
    "required": ["name", "habitat", "wingspan_cm"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": BIRD, "minItems": 50}
MESSAGES = [{"role": "user", "content": "List wading birds as JSON, each with its name, habitat and wingspan_cm."}]
NUM_ROUNDS = 11


def speed(llm: LLM, sampling: SamplingParams) -> float:
    started = time.perf_counter()
    (result,) = llm.chat(MESSAGES, sampling, use_tqdm=False)
    return sum(len(output.token_ids) for output in result.outputs) / (time.perf_counter() - started)


for speculation in ("off", "auto"):
    with LLM(MODEL, quantization="int8", speculation=speculation) as llm:
        for batch, length in ((1, 64), (16, 48)):
            free = SamplingParams(temperature=0.7, seed=0, n=batch, max_tokens=length, ignore_eos=True)
            held = replace(free, ignore_eos=False, structured_outputs={"json": SCHEMA})
            speed(llm, replace(held, max_tokens=1))  # reads the tokenizer, and compiles the schema
            rounds = [(speed(llm, free), speed(llm, held)) for _ in range(NUM_ROUNDS)]
            ratio = statistics.median(under / without for without, under in rounds)
            print(f"speculation {speculation}, batch {batch}: held runs at {ratio:.2f} of free")
