"""/v1/embeddings and /v1/rerank, on one server with a model of each task."""

import json
import os
import re
import signal
import socket

import jsonschema
import numpy as np
import ollama
import openai
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.checkpoints import download
from tests.search import tiny
from tests.search.tiny import TEXTS, TOO_LONG
from tests.server.sdks import ollama_client
from tests.server.servers import serving, wait_for
from tests.server.test_admin import closed

BERLIN = ["Paris is in France.", "Berlin has 3.5 million inhabitants.", "Berlin has many museums."]


@pytest.fixture(scope="module")
def server(embedder, tiny_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models = {"chat": tiny_checkpoint("llama"), "bert": embedder("bert"), "ranker": download(tiny.MS_MARCO)}
    for name, source in (models | {"qwen": embedder("qwen3")}).items():
        (folder / name).symlink_to(source)
    with serving("chat", "bert", "ranker", "qwen", "--threads", 1, "--max-inputs", 5000, cwd=folder) as running:
        yield running


def embed(server, given, model="bert", **options):
    return np.array(
        [each.embedding for each in server.client.embeddings.create(model=model, input=given, **options).data]
    )


def rerank(server, path="/v1/rerank", **body):
    response = server.http.post(path, json={"query": TEXTS[0], "documents": BERLIN} | body)
    assert response.status_code == 200, response.text
    return response.json()


def worker_of(server, model):
    return server.http.get("/health", params={"model": model}).json()["workers"][0]


def metric(server, start):
    (value,) = re.findall(rf"^{re.escape(start)} (\S+)$", server.http.get("/metrics").text, re.MULTILINE)
    return float(value)


def test_base64_floats_and_token_ids_give_one_vector(server):
    reply = server.client.embeddings.create(model="bert", input=["hello world", "Hi"])  # the SDK asks for base64
    assert (reply.model, reply.usage.prompt_tokens, [each.index for each in reply.data]) == ("bert", 7, [0, 1])
    first = reply.data[0].embedding
    for given in ("hello world", [101, 7592, 2088, 102], [[101, 7592, 2088, 102]]):
        assert_array_equal(embed(server, given, encoding_format="float"), [first])


def test_fewer_dimensions_are_the_first_ones_made_a_unit_vector(server):
    start = embed(server, TEXTS[0])[0, :10]
    assert_allclose(embed(server, TEXTS[0], dimensions=10)[0], start / np.linalg.norm(start), atol=1e-6)


def test_a_prompt_is_chosen_by_either_name(server):
    written_out = embed(server, "Represent this query: birds")
    for field in ({"prompt_name": "query"}, {"input_type": "search_query"}):
        assert_array_equal(embed(server, "birds", extra_body=field), written_out)
    assert_array_equal(embed(server, "birds", extra_body={"input_type": "document"}), embed(server, "birds"))


def test_a_long_text_is_cut_only_on_request_and_the_reply_says_so(server):
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] comes to 962 tokens, but the model takes 300"):
        embed(server, ["short", TOO_LONG])
    body = {"input": ["short", TOO_LONG, TOO_LONG * 500], "truncate": True}
    reply = server.http.post("/v1/embeddings", json=body).json()
    assert (reply["usage"]["prompt_tokens"], reply["truncated"]) == (603, {"inputs": 2})
    assert reply["data"][1]["embedding"] == reply["data"][2]["embedding"]
    assert_array_equal(embed(server, TOO_LONG, extra_body={"truncate_prompt_tokens": 4}), embed(server, "A sentence"))


def test_documents_come_back_best_first_in_each_clients_shape(server):
    results = rerank(server)["results"]
    assert [each["document"]["text"] for each in results] == [BERLIN[1], BERLIN[2], BERLIN[0]]
    bare = [{"index": each["index"], "relevance_score": each["relevance_score"]} for each in results]
    as_objects = [{"text": text} for text in BERLIN]
    assert rerank(server, "/v2/rerank", documents=as_objects, top_n=2, return_documents=False)["results"] == bare[:2]
    listed = rerank(server, "/rerank", documents=None, texts=BERLIN)
    assert listed == [{"index": each["index"], "score": each["relevance_score"]} for each in results]
    assert rerank(server, documents=[])["results"] == []
    (cut,) = rerank(server, documents=[TOO_LONG], max_tokens_per_doc=2)["results"]
    assert cut["relevance_score"] == rerank(server, documents=["A sentence"])["results"][0]["relevance_score"]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("embeddings", {}, "input is required"),
        ("embeddings", {"input": []}, "input is an empty list"),
        ("embeddings", {"input": ["a", None]}, r"input\[1\] must be a string or a list of token ids, not None"),
        ("embeddings", {"input": [[1.5]]}, r"input\[0\] must be a string or a list of token ids"),
        ("embeddings", {"input": [[]]}, r"input\[0\] has no tokens"),
        ("embeddings", {"input": [[99999]]}, "token id 99999.*check_embedding_ctx_length"),
        ("embeddings", {"input": [1] * 301}, "comes to 301 tokens"),
        ("embeddings", {"input": ["\ud83d"]}, "lone surrogate"),
        ("embeddings", {"input": ["a"] * 5001}, r"5001 entries, and the limit is 5000 \(--max-inputs\)"),
        ("embeddings", {"input": "a", "dimensions": 65}, "dimensions must be from 1 to this model's 64"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format is wrong"),
        ("embeddings", {"input": "a", "prompt_name": "title"}, "no prompt 'title'; it has query, document"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "leaves none beside the 2 that the model adds"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens must be"),
        ("embeddings", {"input": "a", "model": "chat"}, "chat generates text, and cannot make embeddings"),
        ("embeddings", {"input": "a", "model": "ranker"}, "ranker is a reranker, and cannot make embeddings"),
        ("rerank", {"query": "a"}, "Give documents"),
        ("rerank", {"query": "a", "documents": [{"image": "b"}]}, r"documents\[0\] must be text"),
        ("rerank", {"query": "a", "documents": ["b", TOO_LONG]}, r"documents\[1\] comes to 964 tokens"),
        ("rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n must be"),
        ("rerank", {"query": "a", "documents": ["b"], "model": "bert"}, "bert makes embeddings, and cannot rerank"),
        ("completions", {"prompt": "a", "model": "qwen"}, "qwen makes embeddings, and cannot generate text"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a"}], "model": "bert"}, "use it with /v1/embe"),
    ],
)
def test_a_bad_request_is_told_its_cause(server, path, body, message):
    response = server.http.post(f"/v1/{path}", content=json.dumps(body))
    assert response.status_code == 400
    assert re.search(message, response.json()["error"]["message"])


def test_the_metrics_count_requests_and_tokens(server):
    embed(server, "loaded")
    names = (
        'vllm:request_prompt_tokens_sum{model_name="bert"}',
        'vllm:prompt_tokens_total{engine="0",model_name="bert"}',
    )
    before = [metric(server, name) for name in names]
    embed(server, ["hello world", "Hi"])
    wait_for(lambda: [metric(server, name) - 7 for name in names] == before)


@pytest.mark.parametrize("model", ["bert", "qwen"])
def test_a_client_that_leaves_frees_its_work(server, model):
    expected = embed(server, TEXTS[0], model)
    num_tokens = worker_of(server, model)["load"]["num_prompt_tokens"]
    content = json.dumps({"model": model, "input": [[1000] * 250] * 5000}).encode()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"POST /v1/embeddings HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content)
        wait_for(lambda: worker_of(server, model)["load"]["num_prompt_tokens"] > num_tokens + 1000)
        assert_array_equal(embed(server, TEXTS[0], model), expected)  # it does not wait for the corpus
    wait_for(lambda: metric(server, f'vllm:request_success_total{{finished_reason="abort",model_name="{model}"}}'))
    load = wait_for(lambda: (load := worker_of(server, model)["load"])["num_pending_tokens"] == 0 and load)
    assert load["num_prompt_tokens"] - num_tokens < 250 * 5000


def test_a_worker_that_is_lost_costs_a_request_nothing(server):
    inputs = [[1000 + number % 7] * 200 for number in range(700)]
    expected = np.tile(embed(server, inputs[:7]), (100, 1))
    worker = worker_of(server, "bert")
    os.kill(worker["pid"], signal.SIGSTOP)
    assert_array_equal(embed(server, inputs), expected)  # the server finds that the worker hangs, and ends it
    assert worker_of(server, "bert")["pid"] != worker["pid"]
    assert metric(server, 'whimbrel:failovers_total{model_name="bert"}') > 0


def test_ollama_s_routes_give_the_same_vectors_and_cut_only_on_request(server):
    client, texts = ollama_client(server), ["A whimbrel.", "It has a long curved bill."]
    expected = embed(server, texts)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    reply = client.embed("bert:latest", texts)
    np.testing.assert_allclose(reply.embeddings, expected, atol=1e-6)
    assert reply.prompt_eval_count == server.client.embeddings.create(model="bert", input=texts).usage.prompt_tokens
    older = np.array(client.embeddings("bert", texts[0]).embedding)
    np.testing.assert_allclose(older / np.linalg.norm(older), expected[0], atol=1e-6)
    assert len(client.embed("bert", texts[0], dimensions=4).embeddings[0]) == 4
    assert client.embed("bert", "").embeddings == client.embeddings("bert", "").embedding == []

    long = {"model": "bert", "input": ["word " * 5000, "word"]}
    assert "prompt is too long" in server.http.post("/api/embed", json=long).json()["error"]
    assert server.http.post("/api/embed", json=long | {"truncate": True}).json()["truncated"] == {"inputs": 1}


def test_ollama_s_clients_tell_the_models_apart(server):
    client = ollama_client(server)
    assert [each.model for each in client.list().models] == ["chat", "bert", "qwen"]
    assert client.show("bert:latest").capabilities == ["embedding"]
    assert client.generate("chat:latest", "Hi", options={"num_predict": 1}).model == "chat"
    for wrong, words in [("chat", "cannot make embeddings"), ("nobody", "No model is named")]:
        with pytest.raises(ollama.ResponseError, match=words):
            client.embed(wrong, "a")
    with pytest.raises(ollama.ResponseError, match="cannot generate text"):
        client.generate("bert", "Hi")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"model": "bert", "input": ["a"]}),
        ("/v1/rerank", {"model": "ranker", "query": "a", "documents": ["b"]}),
        ("/api/embed", {"model": "bert", "input": ["a"]}),
        ("/api/embeddings", {"model": "bert", "prompt": "a"}),
    ],
)
def test_a_reply_is_as_the_openapi_document_says(server, path, body):
    document = server.http.get("/openapi.json").json()
    schema = document["paths"][path]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": closed(document["components"])})
    validator.validate(server.http.post(path, json=body).json())
