"""A tiny PenguinVL in the published layout, and the chats that its authors' code answered."""

import numpy as np
from PIL import Image

from tests.models import recorded
from tests.models.recorded import VOCAB_SIZE, chat, decoder_layers, image, linear, picture, video

VISION = {
    "model_type": "penguinvl_vision_encoder",
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "patch_size": 14,
    "rope_theta": 1e3,
    "rope_scaling": None,
}
CONFIG = {
    "model_type": "penguinvl_qwen3",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_theta": 1e6,
    "rope_scaling": None,
    "sliding_window": None,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
    "vision_encoder": None,
    "vision_encoder_config": VISION,
    "vision_projector_type": "mlp2x_gelu",
}
# Like the published one, it cannot show a video without being told its number of frames.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
    "{% for part in ([{'type': 'text', 'text': m.content}] if m.content is string else m.content) %}"
    "{{ image_token + '\\n' if part.type == 'image' else image_token * part.num_frames if part.type == 'video'"
    " else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '' if add_think_prompt else '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
)


def write(folder, saved_as="model.vision_encoder"):
    encoder = "model.vision_encoder"
    shapes = decoder_layers("model", CONFIG, qk_norm=True) | decoder_layers(f"{encoder}.encoder", VISION, qk_norm=True)
    shapes |= linear("model.vision_projector.readout.0", 48, 96) | linear("model.vision_projector.readout.2", 96, 96)
    shapes |= {
        "model.embed_tokens.weight": (VOCAB_SIZE, 96),
        f"{encoder}.embeddings.patch_embedding.weight": (48, 3, 14, 14),
        f"{encoder}.embeddings.patch_embedding.bias": (48,),
    }
    recorded.write_weights(folder, shapes, lambda name: name.replace(encoder, saved_as))
    recorded.write_tokenizer(folder, ["<image>"], TEMPLATE)
    pixels = {
        "image_mean": [0.5, 0.4, 0.6],
        "image_std": [0.5, 0.3, 0.4],
        "min_tokens": 4,
        "max_tokens": 1500,
        "patch_size": 14,
    }
    recorded.write_json(folder, config=CONFIG, preprocessor_config=pixels)
    return folder


def scenes(cuts, width=330, height=250):
    """A frame a letter. Frames of one letter differ only in a corner, and each letter lights other stripes."""
    frames = []
    for at, letter in enumerate(cuts):
        pixels = np.array(picture(width, height, letter))
        pixels[:, np.arange(width) // 40 % 3 == ord(letter) % 3] = 0
        pixels[:20, :20] = picture(20, 20, str(at))
        frames.append(Image.fromarray(pixels))
    return frames


CASES = {  # messages and mm_processor_kwargs
    "text": (chat(), {}),
    "image": (chat(image(100, 75)), {}),
    "images": (chat(image(7, 5), image(150, 20), {"type": "text", "text": "and"}, image(60, 131)), {}),
    "image_over_budget": (chat(image(300, 200)), {"max_tokens": 60}),
    "image_of_several_turns": (chat(image(520, 450)), {}),
    "video": (chat(video(scenes("aab", 120, 90), fps=1)), {}),
    "video_key_frames": (chat(video(scenes("aaabbaaa"), fps=2)), {"fps": 2, "max_tokens": 400}),
    "video_at_the_floor": (chat(video(scenes("aabbb"), fps=1)), {"max_tokens": 60}),
    "video_and_image": (chat(video(scenes("ab", 60, 90), fps=1), image(70, 70)), {}),
}
