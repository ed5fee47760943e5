import json
import shutil

import numpy as np
import pytest

from tests.models.adapters import small_checkpoint
from tests.models.image_families import QUESTION, noise, prepare, reference_inputs, write_json
from tests.models.oracle import EXACT, reference_logprobs
from tests.models.tiny_pixtral import CONFIGS
from tests.models.tower_families import TowerFamily, for_whole_answer, with_slow_variants
from tests.prompts.factories import data_url
from tests.prompts.test_documents import pdf
from tests.server.servers import serving, user
from whimbrel.prompts.media.pdf import page_pictures


@pytest.fixture(scope="module", params=with_slow_variants(CONFIGS))
def folder(request, tmp_path_factory):
    return small_checkpoint(tmp_path_factory, request.param)


class TestPixtral(TowerFamily):
    sizes = ((170, 120), (100, 400), (56, 56))  # rounded up, shrunk, and left as it is
    adapted_modules = ("q_proj", "o_proj", "gate_proj", "merging_layer", "linear_2")

    @pytest.mark.parametrize("size", [(29, 15), (224, 15), (21, 300)])
    def test_odd_images_match_transformers(self, folder, size):
        """transformers fails on smaller ones, which the test of the cap sends."""
        super().test_odd_images_match_transformers(folder, size)

    def test_a_longest_edge_in_the_request_matches_transformers(self, folder):
        parts, size = [noise(170, 120), QUESTION], {"longest_edge": 112}
        self.assert_matches(folder, prepare(folder, *parts, size=size), reference_inputs(folder, *parts, size=size))


def test_low_detail_takes_256_tokens(folder):
    prepared = prepare(folder, noise(896, 896), size={"longest_edge": 1540}, detail="low")
    assert prepared.prompt.media[0].num_rows == 256


def test_lighton_ocr_reads_a_page_of_a_pdf_through_the_server(tmp_path_factory, tmp_path):
    """Its published config calls it a Mistral 3."""
    folder = small_checkpoint(tmp_path_factory, "lighton_ocr")
    published = shutil.copytree(folder, tmp_path / "published")
    write_json(published / "config.json", json.loads((folder / "config.json").read_text()) | {"model_type": "mistral3"})
    document = pdf("Invoice 10310")
    content = [{"type": "image_url", "image_url": {"url": data_url(document, "data:application/pdf;base64")}}]
    with serving(published, "--dtype", "float32", "--threads", 1) as server:
        reply = server.ask(messages=user(content), max_tokens=1, temperature=0, logprobs=True, top_logprobs=5)
    inputs = reference_inputs(folder, *page_pictures(document, 2**26, lambda: None))
    ids = inputs["input_ids"][0].tolist()
    expected = np.sort(reference_logprobs(folder, ids, **for_whole_answer(inputs, len(ids)))[-1])[::-1]
    got = [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
    assert reply["usage"]["prompt_tokens"] == len(ids)
    assert np.abs(got - expected[:5]).max() < EXACT
