"""Short ways to a model's vectors and scores."""

import numpy as np

from whimbrel import LLM


def exact(model, **options):
    return LLM(model, **{"dtype": "float32", "threads": 1} | options)


def vectors(llm, texts, **options):
    return np.array([each.outputs.embedding for each in llm.embed(texts, use_tqdm=False, **options)])


def scores(llm, queries, documents, **options):
    return np.array([each.outputs.score for each in llm.score(queries, documents, use_tqdm=False, **options)])
