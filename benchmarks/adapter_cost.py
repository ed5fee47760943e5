"""How much of decode speed a rank-16 adapter on every linear layer takes.

python benchmarks/adapter_cost.py MODEL [int8 | int4]
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from whimbrel.checkpoints.adapters import adapter_uses
from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.core.request import AdapterUse, Prompt, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine

RANK, NUM_ROUNDS, NUM_STEPS = 16, 8, 16


def write_adapter(checkpoint: Path, folder: Path) -> None:
    random, tensors = np.random.default_rng(0), {}
    for file in checkpoint.glob("*.safetensors"):
        with safe_open(file, "numpy") as weights:
            for name in filter(lambda name: name.endswith("_proj.weight"), weights.keys()):
                num_outputs, num_inputs = weights.get_slice(name).get_shape()
                for half, shape in (("lora_A", (RANK, num_inputs)), ("lora_B", (num_outputs, RANK))):
                    tensors[name.replace("weight", f"{half}.weight")] = 0.01 * random.standard_normal(shape, np.float32)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))


def step_seconds(engine: Engine, adapters: tuple[AdapterUse, ...]) -> list[float]:
    sampling = SamplingParams(temperature=0, max_tokens=1 + NUM_STEPS, ignore_eos=True, seed=0)
    engine.add(Request("r", Prompt(list(range(100, 116))), sampling, adapters))
    seconds = []
    while engine.has_work:
        start = time.perf_counter()
        engine.step()
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


def main(model: str, quantization: str | None = None) -> None:
    checkpoint = open_checkpoint(model)
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(Path(checkpoint.folder), Path(folder))
        engine = Engine(checkpoint, EngineSettings(lora=folder, quantization=quantization, speculation="off"))
    uses = adapter_uses([(engine.info.adapters[0].digest, 1)])
    plain, adapted = [], []
    for _ in range(NUM_ROUNDS):  # in turns, so that a noisy neighbour slows both
        plain += step_seconds(engine, ())
        adapted += step_seconds(engine, uses)
    base, slowed = (1 / statistics.median(seconds) for seconds in (plain, adapted))
    print(f"{engine.info.precision}: {base:.1f} tokens/s, with the adapter {slowed:.1f}, {1 - slowed / base:.1%} less")


if __name__ == "__main__":
    main(*sys.argv[1:])
