"""What the tests of Qwen2-VL, Llama 4 and Mllama share: tiny checkpoints, and the promises that all three keep."""

import json
import re
from functools import cache
from string import Template

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText

from tests import driving
from tests.checkpoints import seed_weights
from tests.driving import answer, make_request, run
from tests.models.oracle import EXACT, errors, reference_logprobs, reference_processor
from tests.prompts.factories import chat, encoded, make_builder, part, user

VOCAB_SIZE = 256  # one token a byte; special tokens follow
QUESTION = "What differs between them? Answer in a word or two, and then say how sure you are of it."
_TEMPLATE = Template(
    "$start{% for message in messages %}{{ message.role }}: {% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'image' %}$image{% elif part.type == 'video' %}"
    "$video{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}$end{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def make_engine(folder, **settings):
    """One thread, since on layers this small a second one only waits."""
    return driving.make_engine(folder, **{"threads": 1} | settings)


def write_json(path, content):
    path.write_text(json.dumps(content))


def write_tokenizer(folder, special_tokens, *, end, image, start="", video="", **config):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: at for at, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end} | config
    )
    template = _TEMPLATE.substitute(start=start, end=end, image=image, video=video)
    write_json(folder / "chat_template.json", {"chat_template": template})


def write_model(folder, config, published_names=(), adjust=lambda name, weight: weight):
    """`published_names` are (pattern, replacement) from the names of transformers' modules to those in the files."""
    write_json(folder / "config.json", config)
    model = seed_weights(AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder)))
    weights = {}
    for name, weight in model.named_parameters():
        for pattern, replacement in published_names:
            name = re.sub(pattern, replacement, name)
        weights[name] = adjust(name, weight.detach()).to(torch.bfloat16).contiguous()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def noise(width, height, seed=0):
    """Every patch is unlike every other, so that one in the wrong place shows."""
    coarse = np.random.default_rng([seed, width, height]).integers(0, 256, (height // 4 + 1, width // 4 + 1, 3), "u1")
    return Image.fromarray(coarse).resize((width, height))


@cache
def builder(folder):
    return make_builder(folder, trusted=True)


def prepare(folder, *parts, **mm_processor_kwargs):
    parts = [part(encoded(p)) if isinstance(p, Image.Image) else p for p in parts]
    return chat(builder(folder), user(*parts), mm_processor_kwargs=mm_processor_kwargs)


def reference_inputs(folder, *parts, **options):
    """What transformers makes of the same message. A part is text, an image, or the list of a clip's frames."""
    processor = reference_processor(folder)
    images, videos = ([p for p in parts if isinstance(p, kind)] for kind in (Image.Image, list))
    content = [p if isinstance(p, str) else {"type": "video" if isinstance(p, list) else "image"} for p in parts]
    text = processor.apply_chat_template(user(*content), add_generation_prompt=True)
    media = ({"images": [images]} if images else {}) | ({"videos": videos} if videos else {})
    return dict(processor(text=[text], **media, **options, add_special_tokens=False, return_tensors="pt"))


class ImageFamily:
    """A subclass gives the fixture `folder`, and `sizes`: three pictures that its processor treats differently."""

    sizes: tuple[tuple[int, int], ...]

    def expected_logprobs(self, folder, token_ids, inputs):
        return reference_logprobs(folder, token_ids, **inputs)

    def assert_matches(self, folder, prepared, inputs, **settings):
        prompt_ids = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask")
        assert prepared.prompt.token_ids == prompt_ids
        engine = make_engine(folder, dtype="float32", **settings)
        # transformers would take a generated placeholder for a part of the prompt's media.
        banned = {item.placeholder_id: -100 for item in prepared.prompt.media}
        got = answer(engine, prepared.prompt, prepared.tensors, prompt_logprobs=5, logit_bias=banned)
        assert errors(got, prompt_ids, self.expected_logprobs(folder, prompt_ids + got.token_ids, inputs)).max() < EXACT

    def several(self, seed=0):
        first, second, third = (noise(*size, seed) for size in self.sizes)
        return ["Look at ", first, " and then at these two, side by side: ", second, third, QUESTION]

    def test_text_alone_matches_transformers(self, folder):
        self.assert_matches(folder, prepare(folder, QUESTION), reference_inputs(folder, QUESTION))

    def test_one_image_matches_transformers(self, folder):
        parts = [noise(*self.sizes[0]), QUESTION]
        self.assert_matches(folder, prepare(folder, *parts), reference_inputs(folder, *parts))

    @pytest.mark.parametrize("device, step_tokens", [("reference", 512), ("cpu", 512), ("cpu", 7)])
    def test_several_images_match_transformers(self, folder, device, step_tokens):
        prepared, inputs = prepare(folder, *self.several()), reference_inputs(folder, *self.several())
        self.assert_matches(folder, prepared, inputs, device=device, max_num_batched_tokens=step_tokens)

    @pytest.mark.parametrize("size", [(1, 1), (199, 1), (2, 300)])
    def test_odd_images_match_transformers(self, folder, size):
        parts = [noise(*size), "What is it?"]
        self.assert_matches(folder, prepare(folder, *parts), reference_inputs(folder, *parts))

    def test_cached_prompt_gives_the_same_bits(self, folder):
        prepared, engine = prepare(folder, *self.several()), make_engine(folder)
        cold, cached = (answer(engine, prepared.prompt, prepared.tensors) for _ in range(2))
        assert cached == cold
        assert cached.num_cached_tokens > prepared.prompt.media[-1].end

    def test_batched_gives_the_same_bits_as_alone(self, folder):
        messages = [self.several(), self.several(seed=1), [QUESTION], [*self.several()[:2], QUESTION]]
        prompts = [prepare(folder, *parts) for parts in messages]
        tensors = {digest: item for prepared in prompts for digest, item in prepared.tensors.items()}
        requests = [make_request(prepared.prompt, str(at)) for at, prepared in enumerate(prompts)]
        engine = make_engine(folder, enable_prefix_caching=False, encoder_cache_memory=0)
        alone = [run(engine, request, tensors=tensors)[0] for request in requests]
        assert run(make_engine(folder, max_num_batched_tokens=29, threads=2), *requests, tensors=tensors) == alone
        assert alone[0] != alone[1]

    @pytest.mark.parametrize("quantization, most", [("int8", 0.1), ("int4", 0.6)])
    def test_quantized_weights_stay_near(self, folder, quantization, most):
        prepared = prepare(folder, *self.several())

        def logprobs(**settings):
            got = answer(make_engine(folder, **settings), prepared.prompt, prepared.tensors, prompt_logprobs=0)
            return np.array([entry.logprob for entry in got.prompt_logprobs])

        assert 0 < np.median(np.abs(logprobs(quantization=quantization) - logprobs(dtype="float32"))) < most
