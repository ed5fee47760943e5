"""Granite 4: Mamba2 among attention layers, dense or with experts."""

from whimbrel.checkpoints.configs.granite_hybrid import GraniteHybridConfig
from whimbrel.models.batch import Batch
from whimbrel.models.families.granite import Granite, GraniteLayer, shared_mlp, sparse_mlp
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import DecoderLayer, Mixer
from whimbrel.models.layers.recurrent import Mamba2
from whimbrel.models.layers.rope import NoRotation, Rotation


class GraniteHybrid(Granite[GraniteHybridConfig]):
    def __init__(self, builder: LayerBuilder, config: GraniteHybridConfig) -> None:
        super().__init__(builder, config)
        self.has_rope = config.position_embedding_type == "rope"

    def make_layer(self, builder: LayerBuilder, config: GraniteHybridConfig, index: int) -> DecoderLayer:
        mixer: Mixer
        if config.layer_types[index] == "linear_attention":
            mixer = Mamba2(builder / "mamba", config.hidden_size, config.mamba, config.rms_norm_eps)
        else:
            mixer = self.make_attention(builder / "self_attn", config, index)
        mlp = sparse_mlp(builder, config) if config.num_local_experts else shared_mlp(builder, config)
        return GraniteLayer(builder, config, mixer, mlp)

    def rotations(self, batch: Batch) -> list[Rotation]:
        return super().rotations(batch) if self.has_rope else [NoRotation(self.ops)] * len(self.layers)
