"""The keys and tensors that all projectors (mmproj files) have."""

from typing import Any

import numpy as np

from whimbrel.checkpoints.gguf.architectures.decoder import MAX_LAYERS, TOWER_TENSORS
from whimbrel.checkpoints.gguf.reader import GgufFile
from whimbrel.checkpoints.gguf.tensors import Tensors, within
from whimbrel.core.errors import StartupError

MAX_IMAGE_SIDE = 2**12

_SIGLIP_LAYER = {
    "ln1": "layer_norm1",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.out_proj",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
SIGLIP_NAMES = {
    "patch_embd": "embeddings.patch_embedding",
    "position_embd": "embeddings.position_embedding",
    "post_ln": "post_layernorm",
    **within("blk.{}.", "encoder.layers.{}.", _SIGLIP_LAYER),
}


class ForeignProjectorError(StartupError):
    """The projector may be sound, but it is not for this model."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; give the model's own with --mmproj, or `--mmproj none` for text alone.")


class Projector:
    """With its tensors still under GGUF's names. Sizes come from those, since early converters wrote wrong keys."""

    def __init__(self, file: GgufFile) -> None:
        self.path = file.path
        self.keys = file.metadata / "clip"
        self.vision = self.keys / "vision"
        self.tensors = Tensors(file)
        self.type = self.keys.text("projector_type", "") or self.vision.text("projector_type", "")
        if not self.type:
            raise ForeignProjectorError(f"{self.path} is not the projector of a vision model")

    @property
    def width(self) -> int:
        return self.vision.integer("embedding_length")

    @property
    def patch_size(self) -> int:
        return self.vision.integer("patch_size", highest=256)

    @property
    def image_size(self) -> int:
        return self.vision.integer("image_size", lowest=self.patch_size, highest=MAX_IMAGE_SIDE)

    def num_layers(self, tower: str = "v") -> int:
        return min(len(self.tensors.matching(rf"{tower}\.blk\.\d+\.ffn_down\.weight")), MAX_LAYERS)

    def encoder_config(self) -> dict[str, Any]:
        """Early converters exchanged the names of the MLP's two matrices, which this also mends."""
        inner_width, num_inputs = self.tensors.shape("v.blk.0.ffn_up.weight", 2)
        if num_inputs != self.width:
            inner_width = num_inputs
            for up in self.tensors.matching(r"v\.blk\.\d+\.ffn_up\.\w+"):
                down = up.replace("ffn_up", "ffn_down")
                self.tensors[up], self.tensors[down] = self.tensors.get(down), self.tensors.get(up)
        return {
            "hidden_size": self.width,
            "intermediate_size": inner_width,
            "num_hidden_layers": self.num_layers(),
            "num_attention_heads": self.vision.integer("attention.head_count", highest=self.width),
            "patch_size": self.patch_size,
        }

    @property
    def eps(self) -> float:
        return self.vision.positive("attention.layer_norm_epsilon", 1e-6)

    def normalization(self) -> dict[str, list[float]]:
        mean, deviation = (self.vision.numbers(key, 3).astype(np.float32) for key in ("image_mean", "image_std"))
        if not np.isfinite(mean).all():
            raise self.vision.wrong("image_mean", "finite")
        if not (np.isfinite(deviation) & (deviation > 0)).all():
            raise self.vision.wrong("image_std", "above zero")
        return {"image_mean": mean.tolist(), "image_std": deviation.tolist()}


class OwnTowers(Projector):
    """The towers in a model's own file, whose keys stand under its architecture."""

    def __init__(self, file: GgufFile) -> None:
        self.path = file.path
        self.type = file.metadata.text("general.architecture")
        self.keys = file.metadata / self.type
        self.vision = self.keys / "vision"
        self.tensors = Tensors(file)
        self.tensors.drop(f"(?!{TOWER_TENSORS}).*")
