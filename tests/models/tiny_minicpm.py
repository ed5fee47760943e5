"""Tiny MiniCPM-V and MiniCPM-o checkpoints in the published layout, and the chats that the authors' code answered."""

from tests.models import recorded
from tests.models.recorded import VOCAB_SIZE, audio, chat, decoder_layers, image, layer_norm, linear, picture, video

VISION = {
    "model_type": "siglip",
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 980,
    "patch_size": 14,
}
AUDIO = {
    "model_type": "whisper",
    "d_model": 40,
    "encoder_ffn_dim": 160,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
}
# The resampler has a head for every 128 of the width.
COMMON = {
    "model_type": "minicpmv",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
    "query_num": 12,
    "drop_vision_last_layer": False,
    "vision_config": VISION,
    "slice_config": {"max_slice_nums": 9},
}
QWEN2 = {"version": 2.6, "sliding_window": 131072, "use_sliding_window": False}
QWEN3 = {"version": 4.5, "head_dim": 32, "rope_scaling": None}
FACTORS = [1 + i * i / 16 for i in range(16)]
LONGROPE = {
    "rope_type": "longrope",
    "factor": 1.0,
    "short_factor": FACTORS,
    "long_factor": FACTORS,
    "original_max_position_embeddings": 4096,
}
OMNI = {"model_type": "minicpmo", "audio_config": AUDIO, "audio_chunk_length": 1.0}
CONFIGS = {
    "v2.6": COMMON | QWEN2 | {"drop_vision_last_layer": True, "vision_config": VISION | {"num_hidden_layers": 3}},
    "v4.0": COMMON
    | {"version": 4.0, "head_dim": 32, "rope_theta": 1e4, "rope_scaling": LONGROPE, "tie_word_embeddings": True},
    "v4.5": COMMON | QWEN3 | {"batch_3d_resampler": True},
    "o2.6": COMMON | QWEN2 | OMNI | {"audio_pool_step": 2, "chunk_input": True},
    "o4.5": COMMON | QWEN3 | OMNI | {"version": "4.5", "audio_pool_step": 5, "stream_input": True},
}
MARKERS = ["<s>", "<unk>", "<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>", "<|audio_start|>",
           "<|audio_end|>", "<|spk_bos|>", "<|spk|>", "<|spk_eos|>", "<|tts_bos|>", "<|tts_eos|>",
           "<|listen|>"]  # fmt: skip
SYSTEM = "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKING = "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
TEMPLATES = {"2.6": SYSTEM + TURNS, "4.0": TURNS, "4.5": TURNS + THINKING}


def vision_shapes():
    shapes = layer_norm("vpm.post_layernorm", 48) | {
        "vpm.embeddings.patch_embedding.weight": (48, 3, 14, 14),
        "vpm.embeddings.patch_embedding.bias": (48,),
        "vpm.embeddings.position_embedding.weight": (70 * 70, 48),
        "resampler.query": (12, 256),
        "resampler.proj": (256, 256),
        "resampler.attn.in_proj_weight": (3 * 256, 256),
        "resampler.attn.in_proj_bias": (3 * 256,),
    }
    for layer in ("vpm.encoder.layers.0", "vpm.encoder.layers.1"):
        shapes |= layer_norm(f"{layer}.layer_norm1", 48) | layer_norm(f"{layer}.layer_norm2", 48)
        shapes |= linear(f"{layer}.mlp.fc1", 48, 100) | linear(f"{layer}.mlp.fc2", 100, 48)
        for name in ("q", "k", "v", "out"):
            shapes |= linear(f"{layer}.self_attn.{name}_proj", 48, 48)
    for name in ("q", "kv", "post"):
        shapes |= layer_norm(f"resampler.ln_{name}", 256)
    return shapes | linear("resampler.kv_proj", 48, 256, False) | linear("resampler.attn.out_proj", 256, 256)


def audio_shapes():
    shapes = layer_norm("apm.layer_norm", 40) | {
        "apm.embed_positions.weight": (1500, 40),
        "tts.emb_text.weight": (8, 8),
    }
    for name, num_inputs in {"conv1": 80, "conv2": 40}.items():
        shapes |= {f"apm.{name}.weight": (40, num_inputs, 3), f"apm.{name}.bias": (40,)}
    for layer in ("apm.layers.0", "apm.layers.1"):
        shapes |= layer_norm(f"{layer}.self_attn_layer_norm", 40) | layer_norm(f"{layer}.final_layer_norm", 40)
        shapes |= linear(f"{layer}.fc1", 40, 160) | linear(f"{layer}.fc2", 160, 40)
        for name in ("q", "k", "v", "out"):
            shapes |= linear(f"{layer}.self_attn.{name}_proj", 40, 40, bias=name != "k")
    return (
        shapes | linear("audio_projection_layer.linear1", 40, 256) | linear("audio_projection_layer.linear2", 256, 256)
    )


def write(name, folder, **changes):
    config, version = CONFIGS[name], name[1:]
    shapes = decoder_layers("llm.model", config, qkv_bias=version == "2.6", qk_norm=version == "4.5") | vision_shapes()
    shapes["llm.model.embed_tokens.weight"] = (VOCAB_SIZE, 256)
    if not config["tie_word_embeddings"]:
        shapes["llm.lm_head.weight"] = (VOCAB_SIZE, 256)
    recorded.write_weights(folder, shapes | (audio_shapes() if "audio_config" in config else {}))
    recorded.write_tokenizer(folder, MARKERS, TEMPLATES[version], bos="<s>" if version == "4.0" else None)
    pixels = {
        "max_slice_nums": 9,
        "scale_resolution": 112,
        "patch_size": 14,
        "use_image_id": True,
        "image_feature_size": 12,
        "slice_mode": True,
        "norm_mean": [0.5, 0.4, 0.6],
        "norm_std": [0.5, 0.3, 0.4],
        "version": 2.6,
    }
    recorded.write_json(folder, config=config | changes, preprocessor_config=pixels)
    return folder


def clip(num_frames, fps, width=150, height=100):
    return video([picture(width, height, str(at)) for at in range(num_frames)], fps)


_FOLLOW_UP = [*chat(image(40, 30)), {"role": "assistant", "content": "Blocks."}, *chat(image(500, 37), image(97, 411))]
CASES = {  # messages and mm_processor_kwargs
    "text": (chat(), {}),
    "image": (chat(image(301, 222)), {}),
    "images": (_FOLLOW_UP, {}),
    "image_of_49_columns": (chat(image(382, 10)), {}),
    "image_options": (chat(image(301, 222)), {"max_slice_nums": 2, "use_image_id": False}),
    "video": (chat(clip(3, fps=1)), {}),
    "video_slices": (chat(clip(2, fps=1)), {"max_slice_nums": 2}),
    "video_packs": (chat(clip(5, fps=2)), {"force_packing": 3, "max_slice_nums": 2}),
    "audio": (chat(audio(37_011)), {}),
    "audio_options": (chat(audio(37_011)), {"chunk_input": True}),
    "long_audio": (chat(audio(16_000 * 31 + 5_000)), {}),
    "audio_just_over_a_piece": (chat(audio(16_000 * 30 + 100)), {}),
    "image_and_audio": ([{"role": "system", "content": "Listen."}, *chat(image(130, 140), audio(9_000))], {}),
}
_SIGHT = ["text", "image", "images", "video"]
_SOUND = ["audio", "long_audio", "image_and_audio"]
CASES_OF = {
    "v2.6": [*_SIGHT, "image_of_49_columns", "image_options", "video_slices"],
    "v4.0": _SIGHT,
    "v4.5": [*_SIGHT, "video_packs"],
    "o2.6": [*_SIGHT, *_SOUND, "audio_just_over_a_piece"],
    "o4.5": [*_SIGHT, *_SOUND, "audio_options"],
}
