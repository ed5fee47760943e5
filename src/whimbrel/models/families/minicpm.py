"""MiniCPM-V 2.6, 4.0 and 4.5, and MiniCPM-o: SigLIP views, each resampled to a fixed number of tokens."""

from collections.abc import Generator

import numpy as np
from msgspec import structs

from whimbrel.checkpoints.configs.minicpm import MiniCPMConfig
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.models.families.llama import Llama
from whimbrel.models.families.minicpm_audio import AudioTower
from whimbrel.models.families.siglip import Siglip
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import SelfAttention
from whimbrel.models.layers.encoder import seeing_all
from whimbrel.models.layers.pixels import leveled
from whimbrel.models.layers.rope import plain_frequencies
from whimbrel.models.model import Encoding
from whimbrel.ops.interface import Tensor


class ViewEncoder(Siglip):
    def _buckets(self, count: int) -> np.ndarray:
        """The authors' torch.arange rounds twice, within whole vectors. At 49 or 58 patches that moves a position."""
        steps, step = np.arange(count), float(np.float32(1 / count))
        lanes = np.where(steps < count // 16 * 16, steps % 8, 0)
        fractions = (((steps - lanes) * step).astype(np.float32) + lanes * step).astype(np.float32)
        return np.searchsorted((np.arange(1, self.side) / self.side).astype(np.float32), fractions, side="right")


class Resampler:
    """Learned queries that attend, once, to the patches of one view, or of one view of several frames."""

    def __init__(self, builder: LayerBuilder, vision_width: int, width: int, num_queries: int) -> None:
        self.ops, self.width, self.num_queries = builder.ops, width, num_queries
        self.head_dim = width // max(1, width // 128)
        self.query = self.ops.upload(builder.array("query", num_queries, width))
        self.kv_proj = builder.linear("kv_proj", vision_width, width) if vision_width != width else None
        self.ln_q, self.ln_kv, self.ln_post = (builder.layer_norm(n, width, 1e-6) for n in ("ln_q", "ln_kv", "ln_post"))
        in_proj = builder.matrix("attn.in_proj_weight", 3 * width, width)
        biases = builder.array("attn.in_proj_bias", 3 * width).reshape(3, width)
        self.q_proj, self.k_proj, self.v_proj = map(builder.linear_of, in_proj.split_rows(3), biases)
        self.out_proj = builder.linear("attn.out_proj", width, width, bias=True)
        self.proj = builder.linear_of(builder.matrix("proj", width, width).transposed())

    def keys_and_values(self, patches: Tensor, rows: int, columns: int, time: int | None) -> np.ndarray:
        """[2, patches, width]. Only the keys know where and when a patch is."""
        row, column = np.divmod(np.arange(rows * columns), columns)
        places = np.hstack([_waves(columns, self.width // 2)[column], _waves(rows, self.width // 2)[row]])
        if time is not None:
            places += _waves(1, self.width, first=time)
        x = self.ln_kv(self.kv_proj(patches) if self.kv_proj else patches)
        return np.stack([self.ops.download(y) for y in (self.k_proj(x + self.ops.upload(places)), self.v_proj(x))])

    def __call__(self, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        upload = self.ops.upload
        queries = self.q_proj(self.ln_q(self.query))
        ranges = upload(seeing_all(self.num_queries, len(keys)))
        mixed = self.ops.attention(queries, upload(keys), upload(values), ranges, self.head_dim, self.head_dim**-0.5)
        return self.ops.download(self.proj(self.ln_post(self.out_proj(mixed))))


class MiniCPM(Llama[MiniCPMConfig]):
    def __init__(self, builder: LayerBuilder, config: MiniCPMConfig) -> None:
        super().__init__(builder, config, "llm.model", "llm.lm_head")
        tower = builder.for_tower()
        builder.weights.ignore(prefix="tts.")  # MiniCPM-o's voice
        if config.init_vision and (vision := config.vision_config):
            num_layers = vision.num_hidden_layers - config.drop_vision_last_layer
            self.vpm = ViewEncoder(tower / "vpm", structs.replace(vision, num_hidden_layers=num_layers))
            self.resampler = Resampler(tower / "resampler", vision.hidden_size, self.hidden_size, config.query_num)
        else:
            builder.weights.ignore(prefix="vpm.")
            builder.weights.ignore(prefix="resampler.")
        if config.has_audio:
            self.audio_tower = AudioTower(tower, config)
        else:
            builder.weights.ignore(prefix="apm.")
            builder.weights.ignore(prefix="audio_projection_layer.")

    def make_attention(self, builder: LayerBuilder, config: MiniCPMConfig, index: int) -> SelfAttention:
        if config.version == "2.6":
            return SelfAttention(builder, config, qkv_bias=True, out_bias=False, qk_norm=False)
        bias = config.attention_bias
        return SelfAttention(builder, config, qkv_bias=bias, out_bias=bias, qk_norm=config.version == "4.5")

    def encode(self, modality: Modality, tensors: MediaTensors) -> Encoding:
        if modality == "audio":
            return (yield from self.audio_tower.encode(tensors["features"], tensors["lengths"]))
        key_ranges = [tensors["overviews"], *tensors.get("slices", ())]  # each [frames, channels, height, width]
        packing, rows = int(tensors["packing"][0]), []
        for first in range(0, len(key_ranges[0]), packing):
            for view in key_ranges:
                pack = []
                for at in range(first, min(first + packing, len(view))):
                    pixels = leveled(view[at], tensors["levels"])
                    pack.append((yield from self._look(pixels, tensors["times"][at] if "times" in tensors else None)))
                rows.append(self.resampler(*np.concatenate(pack, axis=1)))
        return np.concatenate(rows)

    def _look(self, pixels: np.ndarray, time: int | None) -> Generator[int, None, np.ndarray]:
        patches = yield from self.vpm.encode(pixels)
        rows, columns = (length // self.vpm.patch_size for length in pixels.shape[1:])
        keys_and_values = self.resampler.keys_and_values(patches, rows, columns, time)
        yield rows * columns
        return keys_and_values


def _waves(count: int, width: int, first: int = 0) -> np.ndarray:
    """[count, width]: the sines, then the cosines, of the positions from `first` on."""
    angles = np.arange(first, first + count, dtype=np.float32)[:, None] * plain_frequencies(1e4, width)
    return np.hstack([np.sin(angles), np.cos(angles)])
