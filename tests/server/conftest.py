import json

import pytest
from PIL import Image
from skimage import data
from tokenizers import Tokenizer

from tests.server.scripted import PROGRAM, Script
from tests.server.servers import serving, warmed


@pytest.fixture(scope="package")
def server(smollm2):
    limits = ["--max-body-size", "8MiB", "--max-num-seqs", 16, "--max-num-batched-tokens", 64]
    with serving(warmed(smollm2), "--served-model-name", "smol", "other/name", *limits) as running:
        yield running


@pytest.fixture(scope="package")
def tokenizer(smollm2):
    return Tokenizer.from_file(str(smollm2 / "tokenizer.json"))


@pytest.fixture(scope="package")
def thinker(smollm2, tmp_path_factory):
    """SmolLM2 with its end of turn renamed </think>, so that what it would answer is its thinking."""
    folder = tmp_path_factory.mktemp("thinker")
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(smollm2 / name)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((smollm2 / name).read_text("utf-8").replace("<|im_end|>", "</think>"), "utf-8")
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')
    (folder / "chat_template.jinja").write_text(
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}</think>\n{% endfor %}"
        "<|im_start|>assistant\n{% if enable_thinking is not false %}<think>\n{% endif %}"
    )
    with serving(
        warmed(folder), "--prefill-assistant", "--api-key", "none"
    ) as running:  # the key that `Server.client` sends
        yield running


@pytest.fixture(scope="package")
def script(smolvlm, tmp_path_factory):
    return Script.beside(smolvlm, tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="package")
def scripted(script):
    """The server that follows `script`."""
    flags = ["--served-model-name", "tiny", "--api-key", "none", "--max-model-len", 2048, "--threads", 1]
    with serving(script.folder, "--load-format", "dummy", *flags, program=PROGRAM) as running:
        running.http.headers["authorization"] = "Bearer none"
        yield running


@pytest.fixture(scope="package")
def vision(smolvlm):
    with serving(smolvlm) as running:
        yield running


@pytest.fixture(scope="package")
def cat_photo(tmp_path_factory):
    path = tmp_path_factory.mktemp("photos") / "cat.jpg"
    Image.fromarray(data.chelsea()).resize((180, 120)).crop((0, 0, 480, 120)).save(path)  # wide, for few tiles
    return path
