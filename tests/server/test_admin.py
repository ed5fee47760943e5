"""Tokens, metrics, the log and the OpenAPI document."""

import json
import re

import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.servers import user, wait_for
from whimbrel.server.app import ENDPOINTS

OPERATIONS = [f"{each.method} {each.path.replace(':path', '')}" for each in ENDPOINTS if each.operation_id]
TEXT = "A whimbrel 🐦<|im_end|>"


def test_tokens_are_the_tokenizer_s_and_come_back_as_the_text(server, tokenizer):
    expected = tokenizer.encode(TEXT)
    reply = server.http.post("/tokenize", json={"prompt": TEXT, "return_token_strs": True}).json()
    assert (reply["tokens"], reply["token_strs"], reply["count"]) == (expected.ids, expected.tokens, len(expected))
    assert server.http.post("/detokenize", json={"tokens": expected.ids}).json() == {"prompt": TEXT, "content": TEXT}
    pieces = server.http.post("/tokenize", json={"content": TEXT, "with_pieces": True}).json()["tokens"]
    spellings = [each["piece"].encode() if isinstance(each["piece"], str) else bytes(each["piece"]) for each in pieces]
    assert b"".join(spellings).decode() == TEXT


def test_the_tokenizer_s_info_is_that_of_its_config(server, smollm2):
    config, info = (
        json.loads((smollm2 / "tokenizer_config.json").read_text()),
        server.http.get("/tokenizer_info").json(),
    )
    assert info == {name: config[name] for name in info}


@pytest.mark.parametrize("more", [{}, {"tools": [{"type": "function", "function": {"name": "look"}}]}])
def test_a_conversation_s_tokens_are_those_that_the_model_gets(server, more):
    asked = {"messages": user(TEXT), **more}
    choice = server.choice(**asked, max_tokens=1, return_token_ids=True)
    assert server.http.post("/tokenize", json=asked).json()["tokens"] == choice["prompt_token_ids"]


@pytest.mark.parametrize(
    ("route", "body"),
    [("/tokenize", {}), ("/tokenize", {"prompt": 1}), ("/tokenize", {"prompt": "a", "messages": user("a")}),
     ("/tokenize", {"messages": []}), ("/detokenize", {}), ("/detokenize", {"tokens": [-1]}),
     ("/detokenize", {"tokens": [2**40]}), ("/detokenize", {"tokens": [True]})],
)  # fmt: skip
def test_bad_input_for_the_tokenizer_is_refused(server, route, body):
    response = server.http.post(route, json=body)
    assert response.status_code == 400
    assert response.json()["error"]["param"] in ("prompt", "messages", "tokens")


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {(x.name, x.labels.get("finished_reason") or x.labels.get("le")): x.value for x in samples}


def test_metrics_count_what_the_replies_report(server):
    server.wait_for_load(num_running=0, num_waiting=0)
    asked = {"prompt": list(range(1000, 1070)), "max_tokens": 5, "ignore_eos": True}
    before = scrape(server)
    server.ask(**asked)
    server.stream(**asked)
    expected = {
        ("vllm:prompt_tokens_total", None): 140,
        ("vllm:prefix_cache_queries_total", None): 140,
        ("vllm:prefix_cache_hits_total", None): 64,
        ("vllm:generation_tokens_total", None): 10,
        ("vllm:request_success_total", "length"): 2,
        ("vllm:time_to_first_token_seconds_count", None): 2,
        ("vllm:request_prompt_tokens_bucket", "50.0"): 0,
        ("vllm:request_prompt_tokens_bucket", "100.0"): 2,
        ("vllm:request_generation_tokens_sum", None): 10,
        ("vllm:num_requests_waiting", None): 0,
        ("whimbrel:failovers_total", None): 0,
        ("whimbrel:encoder_cache_hits_total", None): 0,
    }
    key = ("vllm:request_success_total", "length")
    after = wait_for(lambda: (now := scrape(server)) and now[key] >= before[key] + 2 and now)
    assert {key: after[key] - before[key] for key in expected} == expected
    gaps = ("vllm:inter_token_latency_seconds_count", None)
    assert 4 < after[gaps] - before[gaps] <= 8  # speculation may bring several tokens at once


def test_timings_count_the_tokens_that_were_computed(server):
    asked = {"prompt": list(range(2000, 2040)), "max_tokens": 3, "ignore_eos": True}
    whole, (*earlier, last) = server.ask(**asked), server.stream(**asked)
    counts = [[reply["timings"][name] for name in ("cache_n", "prompt_n", "predicted_n")] for reply in (whole, last)]
    assert counts == [[0, 40, 3], [32, 8, 3]]
    timings = whole["timings"]
    assert 0 < timings["prompt_ms"] + timings["predicted_ms"] <= 1000 * whole["timing"]["elapsed_seconds"]
    assert not any("timings" in chunk for chunk in earlier)


@pytest.mark.parametrize(("more", "status"), [({}, 200), ({"stream": True}, 200), ({"top_p": "a secret"}, 400)])
def test_a_request_logs_one_line_with_its_id_and_without_its_content(server, more, status):
    request_id = server.post(messages=user("a secret"), max_tokens=1, **more).headers["x-request-id"]
    (line,) = wait_for(lambda: [line for line in server.log.splitlines() if request_id in line])
    assert f"POST /v1/chat/completions {status}" in line
    assert "secret" not in server.log
    assert line.endswith('cause="top_p must be a number, not ..."') == (status == 400)


def test_the_openapi_document_has_every_route_but_its_own_and_the_page_s(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    assert {f"{method.upper()} {path}" for path in paths for method in paths[path]} == set(OPERATIONS)
    assert {each.path for each in ENDPOINTS if not each.operation_id} == {
        "/",
        "/static/{name}",
        "/page/markdown",
        "/openapi.json",
        *("/rerank", "/reranking", "/v1/reranking", "/v2/rerank"),  # other names of /v1/rerank
    }


def closed(schema):
    """A copy that allows no field that it does not name."""
    if isinstance(schema, dict):
        strict = {"additionalProperties": False} if "properties" in schema else {}
        return {key: closed(value) for key, value in schema.items()} | strict
    return [closed(each) for each in schema] if isinstance(schema, list) else schema


EVERYTHING = {"max_completion_tokens": 2, "n": 2, "stop": ["x"], "return_token_ids": True, "prompt_logprobs": 1}
BODIES = {
    "/v1/chat/completions": EVERYTHING | {"messages": user([{"type": "text", "text": "Hi"}]), "top_logprobs": 1},
    "/v1/completions": EVERYTHING | {"prompt": ["Hi there", [5, 6]], "echo": True, "logprobs": 1},
    "/tokenize": {"content": TEXT, "with_pieces": True},
    "/detokenize": {"tokens": [5]},
    "/lora-adapters": [],
    "/v1/messages": {"messages": user("Hi"), "max_tokens": 2},
    "/v1/messages/count_tokens": {"messages": user("Hi")},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2, "top_logprobs": 1},
    "/api/chat": {"messages": user("Hi"), "options": {"num_predict": 2}, "logprobs": True, "stream": False},
    "/api/generate": {"prompt": "Hi", "options": {"num_predict": 2}, "stream": False},
    "/api/show": {"model": "smol"},
}


OTHER_TASKS = "embed|rerank|score|audio"  # their routes need other models, and are tested beside those


@pytest.mark.parametrize("route", [route for route in OPERATIONS if not re.search(f"metrics|{OTHER_TASKS}", route)])
def test_requests_and_replies_are_as_the_openapi_document_says(server, route):
    document, (method, path) = server.http.get("/openapi.json").json(), route.split()
    operation = document["paths"][path][method.lower()]

    def check(value, part, media_type="application/json"):
        schema = part["content"][media_type]["schema"] | {"components": closed(document["components"])}
        jsonschema.Draft202012Validator(schema).validate(value)

    body = BODIES[path] if method == "POST" else None
    name = (
        server.http.post("/v1/responses", json=BODIES["/v1/responses"]).json()["id"] if "responses/" in path else "smol"
    )
    check(server.http.request(method, path.format(name=name), json=body).json(), operation["responses"]["200"])
    if method == "POST":
        check(body, operation["requestBody"])
        check(server.http.post(path, content="1").json(), operation["responses"]["400"])
    for media_type in operation["responses"]["200"]["content"].keys() - {"application/json"}:
        text = server.http.post(path, json=body | {"stream": True, "stream_options": {"include_usage": True}}).text
        for piece in re.findall(r"^(?:data: )?(\{.*)", text, re.MULTILINE) or ["null"]:
            check(json.loads(piece), operation["responses"]["200"], media_type)
