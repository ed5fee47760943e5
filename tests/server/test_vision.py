"""The main job: a real photograph, a real model and the official client."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from skimage import data

from tests.server.servers import user


def about(pixels, question):
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
    return user([{"type": "image_url", "image_url": {"url": url, "detail": "low"}}, {"type": "text", "text": question}])


def test_a_photograph_is_described_while_others_share_the_batch(vision):
    asked = {"messages": about(data.chelsea(), "What animal is this?"), "temperature": 0, "max_tokens": 12}
    with ThreadPoolExecutor(3) as pool:
        others = [pool.submit(vision.ask, prompt=word, max_tokens=24, ignore_eos=True) for word in "abc"]
        stream = vision.client.chat.completions.create(model="any", stream=True, **asked)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert "cat" in text.lower()
    assert [other.result()["usage"]["completion_tokens"] for other in others] == [24] * 3
    again = vision.ask(**asked)
    assert again["choices"][0]["message"]["content"] == text
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64


def test_processor_options_reach_the_processor(vision):
    response = vision.post(messages=about(data.chelsea(), "Hi"), mm_processor_kwargs={"no_such_option": 1})
    assert response.status_code == 400
    assert "no_such_option" in response.json()["error"]["message"]


def test_a_prompt_has_one_bos_and_a_typed_placeholder_stays_text(vision):
    def prompt_ids(messages):
        return vision.choice(messages=messages, max_tokens=1, return_token_ids=True)["prompt_token_ids"]

    alone, with_image = prompt_ids(user("<image>?")), prompt_ids(about(data.chelsea(), "<image>?"))
    assert (alone.count(1), with_image.count(1)) == (1, 1)
    assert (alone.count(49190), with_image.count(49190)) == (0, 64)


@pytest.mark.parametrize("stream", [False, True])
def test_an_unreadable_image_is_refused(vision, stream):
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    response = vision.post(messages=user([part]), stream=stream)
    assert response.status_code == 400
    assert "image" in response.json()["error"]["message"]
