"""Tiny seeded Gemma 4 checkpoints, one for each published kind. They need no download.

`write_gemma4(name, folder)` takes a name in `GEMMA4`; `gemma4_logprobs` is what transformers makes of a prompt.
"""

import json
import string
from copy import deepcopy

import torch
import transformers
from safetensors.torch import save_file

from tests.checkpoints import seed_weights

MARKS = dict(boi_token="<|image>", image_token="<|image|>", eoi_token="<image|>", boa_token="<|audio>",
             audio_token="<|audio|>", eoa_token="<audio|>", sot_token="<|turn>", eot_token="<turn|>")  # fmt: skip
# The last pair spans the edge between a user's text and a video's first time.
MERGES = [("▁", "a"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("i", "s"), ("▁", "is"), ("▁", "0"), (":", "0")]
TOKENS = [
    *("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *MARKS.values(), "<|video|>"),
    *(f"<0x{byte:02X}>" for byte in range(256)),
    *f"▁\n{string.ascii_letters}{string.digits}{string.punctuation}",
    *map("".join, MERGES),
]
IDS = {token: token_id for token_id, token in enumerate(TOKENS)}
TEMPLATE = r"""{{ bos_token }}
{%- for message in messages %}
{{- '<|turn>' + message.role.replace('assistant', 'model') + '\n' }}
{%- for part in ([{'type': 'text', 'text': message.content}] if message.content is string else message.content) %}
{{- part.text | trim if part.type == 'text' else '<|' + part.type + '|>' }}
{%- endfor %}
{{- '<turn|>\n' }}
{%- endfor %}
{{- '<|turn>model\n' if add_generation_prompt }}"""

WINDOW = 40  # less than the smallest picture
SLIDING, FULL = "sliding_attention", "full_attention"
TEXT = dict(vocab_size=len(TOKENS), hidden_size=96, intermediate_size=136, num_attention_heads=4, num_key_value_heads=2,
            head_dim=24, global_head_dim=48, sliding_window=WINDOW, max_position_embeddings=4096,
            final_logit_softcapping=30.0)  # fmt: skip
LARGE = TEXT | dict(num_hidden_layers=4, layer_types=[SLIDING, FULL, SLIDING, FULL], hidden_size_per_layer_input=0,
                    attention_k_eq_v=True, num_global_key_value_heads=1,
                    use_bidirectional_attention="vision")  # fmt: skip
SMALL = TEXT | dict(num_hidden_layers=6, layer_types=[SLIDING, FULL, SLIDING, FULL, SLIDING, FULL],
                    num_kv_shared_layers=2, use_double_wide_mlp=True, hidden_size_per_layer_input=20,
                    vocab_size_per_layer_input=len(TOKENS))  # fmt: skip
EXPERTS = dict(enable_moe_block=True, num_experts=8, top_k_experts=3, moe_intermediate_size=40)
PATCHES = dict(patch_size=4, pooling_kernel_size=3)
VISION = PATCHES | dict(hidden_size=40, intermediate_size=72, num_hidden_layers=2, num_attention_heads=2,
                        num_key_value_heads=2, head_dim=20, position_embedding_size=3360,
                        rope_parameters=dict(rope_type="default", rope_theta=100.0))  # fmt: skip
AUDIO = dict(hidden_size=40, num_hidden_layers=2, num_attention_heads=2, subsampling_conv_channels=[16, 6],
             output_proj_dims=56, attention_logit_cap=5.0)  # fmt: skip
GEMMA4 = {
    "e_series": dict(model_type="gemma4", text_config=SMALL, vision_config=VISION | dict(use_clipped_linears=True),
                     audio_config=AUDIO),
    "dense": dict(model_type="gemma4", text_config=LARGE, vision_config=VISION | dict(standardize=True),
                  audio_config=None),
    "moe": dict(model_type="gemma4", text_config=LARGE | EXPERTS, vision_config=VISION | dict(standardize=True),
                audio_config=None),
    "unified": dict(model_type="gemma4_unified", text_config=LARGE, audio_config=dict(audio_embed_dim=640),
                    vision_config=PATCHES | dict(mm_embed_dim=56, output_proj_dims=56)),
}  # fmt: skip
VIDEO_FRAMES = 3


def write_gemma4(name, folder, published=True):
    """As Google lays its files out or, if not `published`, as transformers saves a fine-tuned model, in shards."""
    config = GEMMA4[name] | {f"{kind}_token_id": IDS[f"<|{kind}|>"] for kind in ("image", "audio", "video")}
    config |= {f"{mark}_id": IDS[MARKS[mark]] for mark in ("boi_token", "eoi_token", "boa_token")}
    config |= dict(eoa_token_index=IDS["<audio|>"], eos_token_id=[IDS["<eos>"], IDS["<turn|>"]], dtype="bfloat16")
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(**deepcopy(config)))
    _seed(model)
    if published:
        (folder / "config.json").write_text(json.dumps(config | {"architectures": [type(model).__name__]}))
        save_file(_published_weights(model), folder / "model.safetensors", {"format": "pt"})
    else:
        model.save_pretrained(folder, save_original_format=False, max_shard_size="500KB")
    _write_preprocessing(folder, "Gemma4Unified" if name == "unified" else "Gemma4")
    return folder


def gemma4_logprobs(model, token_ids, **media):
    """[tokens, vocabulary], of a transformers model; `media` is what its processor made, less what follows the ids."""
    ids = torch.tensor([token_ids])
    kinds = (ids == IDS["<|image|>"]) + 2 * (ids == IDS["<|video|>"]) + 3 * (ids == IDS["<|audio|>"])
    # Left to itself, the unified model's `forward` lets every layer see a whole picture. Google's own code and this
    # method of the same class let only the sliding layers, and within their window.
    masks = model.create_masks_for_generate(model.config, torch.zeros(*ids.shape, 1), None, None, None, kinds)
    with torch.no_grad():
        return model(input_ids=ids, attention_mask=masks, use_cache=False, **media).logits[0].log_softmax(-1).numpy()


def _seed(model):
    seed_weights(model)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        uniform = torch.rand(tensor.shape, generator=generator)
        if name.endswith(("_min", "_max")):  # tight enough to clip
            tensor.copy_((1.5 + uniform) * (-1 if name.endswith("_min") else 1))
        elif name.endswith(("layer_scalar", "std_scale", "std_bias")):
            tensor.copy_(0.5 + uniform)
        elif name.endswith("k_norm.weight"):  # scores are not scaled, so training leaves this small
            tensor.mul_(0.3)


def _published_weights(model):
    weights = {}
    for name, tensor in model.state_dict().items():
        if "embed_vision.p" in name:
            name = name.replace("embed_vision", "vision_embedder")
        weights[name.replace("multimodal_embedder.", "")] = tensor
    del weights["lm_head.weight"]
    # Layers that share their KV still have weights for it, shaped as those of two layers before.
    text = model.config.text_config
    for index in range(text.num_hidden_layers - text.num_kv_shared_layers, text.num_hidden_layers):
        for part in ("k_proj", "v_proj", "k_norm"):
            name = f"model.language_model.layers.{{}}.self_attn.{part}.weight"
            weights[name.format(index)] = -weights[name.format(index - 2)]
    return weights


def _write_preprocessing(folder, family):
    tokenizer = transformers.GemmaTokenizer(IDS, MERGES, extra_special_tokens=MARKS)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|video|>"]})
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    features = {} if family == "Gemma4Unified" else dict(feature_size=AUDIO["subsampling_conv_channels"][0])
    config = dict(
        processor_class=f"{family}Processor",
        audio_ms_per_token=40,
        audio_seq_length=750,
        feature_extractor=features | dict(feature_extractor_type=f"{family}AudioFeatureExtractor"),
        image_processor=PATCHES | dict(image_processor_type=f"{family}ImageProcessor", max_soft_tokens=140),
        video_processor=PATCHES
        | dict(video_processor_type=f"{family}VideoProcessor", max_soft_tokens=70, num_frames=VIDEO_FRAMES),
    )
    (folder / "processor_config.json").write_text(json.dumps(config))
