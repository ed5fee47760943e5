"""Serve text and an image from an environment that has Whimbrel and no extra. `make test-bare` runs this."""

import base64
import io
import json
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import httpx
from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FLAGS = ["--quantization", "int8", "--max-image-tokens", "64", "--port", "0"]


def picture_of(colour):
    file = io.BytesIO()
    Image.new("RGB", (256, 256), colour).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def streamed_answer(url, *content):
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 24, "stream": True}
    response = httpx.post(f"{url}/chat/completions", json=body, timeout=300, trust_env=False).raise_for_status()
    chunks = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    answer = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    print(repr(answer))
    return answer.lower()


def check(server):
    url = next(found[1] for line in server.stdout if (found := re.match(r"Ready +(\S+)", line)))
    assert "paris" in streamed_answer(url, {"type": "text", "text": "What is the capital of France?"})
    for colour in ("red", "blue"):
        question = {"type": "text", "text": "What colour is this picture?"}
        assert colour in streamed_answer(url, picture_of(colour), question)


def main():
    assert not find_spec("torch") and not find_spec("torchvision"), "this environment is not bare"
    command = [Path(sys.executable).with_name("whimbrel"), "serve", MODEL, *FLAGS]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"WHIMBREL_CACHE_DIR": cache}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
            try:
                check(server)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
