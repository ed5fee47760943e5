"""Text encoders. The converter writes RoBERTa and XLM-RoBERTa as `bert`, without their first two positions."""

from typing import Any

from whimbrel.checkpoints.gguf.architectures.decoder import MAX_POSITIONS, Conversion, Decoder
from whimbrel.checkpoints.gguf.tensors import within
from whimbrel.core.errors import StartupError

BERT_NAMES = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "cls": "classifier.dense",
    "cls.output": "classifier.out_proj",
    **within(
        "blk.{}.",
        "encoder.layer.{}.",
        {
            "attn_q": "attention.self.query",
            "attn_k": "attention.self.key",
            "attn_v": "attention.self.value",
            "attn_output": "attention.output.dense",
            "attn_output_norm": "attention.output.LayerNorm",
            "ffn_up": "intermediate.dense",
            "ffn_down": "output.dense",
            "layer_output_norm": "output.LayerNorm",
        },
    ),
}
NOMIC_NAMES = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "emb_ln",
    **within(
        "blk.{}.",
        "encoder.layers.{}.",
        {
            "attn_qkv": "attn.Wqkv",
            "attn_output": "attn.out_proj",
            "attn_output_norm": "norm1",
            "ffn_up": "mlp.fc11",
            "ffn_gate": "mlp.fc12",
            "ffn_down": "mlp.fc2",
            "layer_output_norm": "norm2",
        },
    ),
}
MODERNBERT_NAMES = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "output_norm": "final_norm",
    "cls": "head.dense",
    "cls.norm": "head.norm",
    "cls.output": "classifier",
    **within(
        "blk.{}.",
        "layers.{}.",
        {
            "attn_norm": "attn_norm",
            "attn_qkv": "attn.Wqkv",
            "attn_output": "attn.Wo",
            "ffn_norm": "mlp_norm",
            "ffn_up": "mlp.Wi",
            "ffn_down": "mlp.Wo",
        },
    ),
}
_MEAN_POOLING, _CLS_POOLING = 1, 2


def bert(file: Decoder) -> Conversion:
    tensors = file.tensors
    if "cls.output.weight" in tensors and "cls.weight" not in tensors:
        raise StartupError(
            f"{file.path} is a BERT reranker whose pooler the converter left out, so its scores would not be the "
            "model's. Give the original checkpoint."
        )
    for layer in range(file.num_layers):
        file.split_qkv(layer, file.num_heads, file.head_dim)
    config = _config(file, "bert") | {
        "max_position_embeddings": tensors.shape("position_embd.weight", 2)[0],
        "type_vocab_size": _num_token_types(file),
    }
    return Conversion(config, tensors.renamed(BERT_NAMES))


def nomic_bert(file: Decoder) -> Conversion:
    config = _config(file, "nomic_bert") | {
        "type_vocab_size": _num_token_types(file),
        "rope_theta": file.keys.positive("rope.freq_base", 1000),
    }
    return Conversion(config, file.tensors.renamed(NOMIC_NAMES))


def modernbert(file: Decoder) -> Conversion:
    keys, tensors = file.keys, file.tensors
    config = _config(file, "modernbert")
    is_mean = keys.integer("classifier.pooling_type", _MEAN_POOLING, highest=_CLS_POOLING) == _MEAN_POOLING
    config |= {
        "norm_eps": config["layer_norm_eps"],
        "hidden_activation": keys.text("hidden_activation", "gelu"),
        "local_attention": keys.integer("attention.sliding_window"),
        "global_attn_every_n_layers": keys.integer("attention.sliding_window_pattern", 3),
        "global_rope_theta": keys.positive("rope.freq_base", 160000),
        "local_rope_theta": keys.positive("rope.freq_base_swa", 10000),
        "norm_bias": "output_norm.bias" in tensors,
        "attention_bias": "blk.0.attn_qkv.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "classifier_bias": "cls.bias" in tensors,
        "classifier_pooling": "mean" if is_mean else "cls",
    }
    return Conversion(config, tensors.renamed(MODERNBERT_NAMES))


def _config(file: Decoder, model_type: str) -> dict[str, Any]:
    vocab_size = file.tensors.shape("token_embd.weight", 2)[0]
    if file.vocabulary.size > vocab_size:
        raise StartupError(f"{file.path} has {file.vocabulary.size:,} tokens, but embeddings for {vocab_size:,}.")
    eps_key = "attention.layer_norm_epsilon"
    if eps_key not in file.keys:  # the converter takes a config's norm_eps for an RMS norm's
        eps_key = "attention.layer_norm_rms_epsilon"
    config = {
        "model_type": model_type,
        "vocab_size": vocab_size,
        "hidden_size": file.width,
        "intermediate_size": file.same_in_all_layers("feed_forward_length"),
        "num_hidden_layers": file.num_layers,
        "num_attention_heads": file.num_heads,
        "max_position_embeddings": file.keys.integer("context_length", highest=MAX_POSITIONS),
        "layer_norm_eps": file.keys.positive(eps_key),
    }
    if "cls.output.weight" not in file.tensors:
        return config
    return config | {"architectures": ["ForSequenceClassification"], "num_labels": _num_rows(file, "cls.output.weight")}


def _num_token_types(file: Decoder) -> int:
    return _num_rows(file, "token_types.weight")


def _num_rows(file: Decoder, name: str) -> int:
    """A single row may be stored as a vector."""
    shape = file.tensors.get(name).shape
    return shape[0] if len(shape) == 2 else 1
