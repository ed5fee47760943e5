"""How far a running server's next-token distributions are from those of transformers in float32.

python benchmarks/fidelity.py http://127.0.0.1:8000 HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
from random import Random

import httpx
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import ENGLISH

NUM_PASSAGES, PLACES, NUM_TOP = 4, range(16, 272, 4), 20


def served_logprobs(http: httpx.Client, model: str, prompt: list[int]) -> dict[str, float]:
    request = {"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": NUM_TOP}
    return (
        http.post("/v1/completions", json=request)
        .raise_for_status()
        .json()["choices"][0]["logprobs"]["top_logprobs"][0]
    )


def divergence(exact: dict[str, float], served: dict[str, float]) -> float:
    """In nats. Tokens that either list lacks count as one outcome, as do those that are no whole character."""
    shared = [token for token in exact.keys() & served.keys() if "\ufffd" not in token]
    likely = np.exp([[logprobs[token] for token in shared] for logprobs in (exact, served)])
    p, q = np.hstack([likely, (1 - likely.sum(1, keepdims=True)).clip(1e-7)])
    return float(p @ np.log(p / q))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("checkpoint", help="the one that is being served")
    parser.add_argument("--model", default="m")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    tokenizer, rng, nats = AutoTokenizer.from_pretrained(args.checkpoint), Random(args.seed), []
    oracle = AutoModelForCausalLM.from_pretrained(args.checkpoint, dtype=torch.float32)
    with httpx.Client(base_url=args.url, timeout=None, trust_env=False) as http, torch.no_grad():
        for _ in range(NUM_PASSAGES):
            ids = tokenizer.encode(ENGLISH[rng.randrange(len(ENGLISH) - 3000) :][:3000])[: PLACES.stop]
            logprobs, tokens = oracle(torch.tensor([ids])).logits[0].log_softmax(-1).topk(NUM_TOP)
            for place in PLACES:
                names = tokenizer.batch_decode(tokens[place - 1, :, None])
                exact = dict(zip(names, logprobs[place - 1].tolist(), strict=True))
                nats.append(divergence(exact, served_logprobs(http, args.model, ids[:place])))
    print(f"{1000 * np.mean(nats):.1f} millinats, the mean at {len(nats)} places")


if __name__ == "__main__":
    main()
