"""Answer a question from a folder of PDFs, with three models on one server:

whimbrel serve Qwen/Qwen3-4B-Instruct-2507 sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2
python examples/ask_pdfs.py FOLDER "When is the rent due?" [URL]
"""

import sys
from pathlib import Path

import numpy as np
import pypdfium2
from openai import OpenAI

PASSAGE_WORDS, OVERLAP_WORDS = 120, 20
NUM_CANDIDATES, NUM_SOURCES, BATCH_SIZE = 20, 3, 256

folder, question = Path(sys.argv[1]), sys.argv[2]
client = OpenAI(base_url=sys.argv[3] if len(sys.argv) > 3 else "http://127.0.0.1:8000/v1", api_key="none")
model_for = {task: model.id for model in reversed(client.models.list().data) for task in model.tasks}
if missing := {"embed", "score", "generate"} - model_for.keys():
    sys.exit(f"The server has no model to {' or '.join(sorted(missing))} with.\n{__doc__}")


def read_passages(path: Path) -> list[tuple[str, str]]:
    """(where, text), overlapping so that a sentence is whole in one of them."""
    passages = []
    for number, page in enumerate(pypdfium2.PdfDocument(path), 1):
        words = page.get_textpage().get_text_bounded().split()
        for start in range(0, len(words), PASSAGE_WORDS - OVERLAP_WORDS):
            where = f"{path.relative_to(folder)}, page {number}"
            passages.append((where, " ".join(words[start : start + PASSAGE_WORDS])))
    return passages


def embed(texts: list[str]) -> np.ndarray:
    """A passage of figures or formulas may have more tokens than the model takes, so it may be cut."""
    vectors = []
    for start in range(0, len(texts), BATCH_SIZE):
        batch, cut = texts[start : start + BATCH_SIZE], {"truncate_prompt_tokens": -1}
        reply = client.embeddings.create(model=model_for["embed"], input=batch, extra_body=cut)
        vectors += [each.embedding for each in reply.data]
    return np.array(vectors) / np.linalg.norm(vectors, axis=1, keepdims=True)


passages = []
for path in sorted(folder.rglob("*.[pP][dD][fF]")):
    try:
        found, cause = read_passages(path), "It has no text, and may be a scan."
    except (pypdfium2.PdfiumError, OSError) as error:
        found, cause = [], str(error)
    if not found:
        print(f"{path} is left out. {cause}", file=sys.stderr)
    passages += found
if not passages:
    sys.exit(f"{folder} has no PDF with text.")

# Vectors find candidates quickly. The reranker reads each beside the question, which is slower and more exact.
similarities = embed([text for _, text in passages]) @ embed([question])[0]
candidates = [passages[index] for index in np.argsort(-similarities)[:NUM_CANDIDATES]]
asked = {"model": model_for["score"], "query": question, "documents": [text for _, text in candidates]}
ranking = client.post("/rerank", body=asked | {"top_n": NUM_SOURCES, "truncate_prompt_tokens": -1}, cast_to=object)
sources = [candidates[result["index"]] for result in ranking["results"]]

excerpts = "\n\n".join(text for _, text in sources)
reply = client.chat.completions.create(
    model=model_for["generate"],
    messages=[{"role": "user", "content": f"{excerpts}\n\nAnswer briefly, from the text above. {question}"}],
    temperature=0,
    max_completion_tokens=300,
)
print(reply.choices[0].message.content)
print("\nSources:", *dict.fromkeys(where for where, _ in sources), sep="\n  ")
