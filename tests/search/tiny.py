"""Seeded tiny embedders and rerankers of the real architectures, with real tokenizers."""

import json
import shutil
from pathlib import Path

from tests.checkpoints import SMOLLM2, seed_weights
from whimbrel.checkpoints.checkpoint import open_checkpoint

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
ROBERTA, XLM_ROBERTA = "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"

MAX_TOKENS = 300  # more than one of attention's segments
SIZES = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4)
# The config of each type, and whose tokenizer it has.
TYPES = {
    "bert": (dict(vocab_size=30522, max_position_embeddings=MAX_TOKENS), MINILM),
    "roberta": (dict(vocab_size=50265, max_position_embeddings=MAX_TOKENS + 2, type_vocab_size=1), ROBERTA),
    "xlm-roberta": (dict(vocab_size=250002, max_position_embeddings=MAX_TOKENS + 2, type_vocab_size=1), XLM_ROBERTA),
    "modernbert": (dict(vocab_size=50265, max_position_embeddings=MAX_TOKENS, num_hidden_layers=4, local_attention=16,
                        pad_token_id=1, bos_token_id=0, eos_token_id=2, cls_token_id=0, sep_token_id=2), ROBERTA),
    "nomic_bert": (dict(vocab_size=30528, max_position_embeddings=MAX_TOKENS), MINILM),
    "qwen3": (dict(vocab_size=49152, max_position_embeddings=MAX_TOKENS, num_key_value_heads=2, head_dim=32), SMOLLM2),
}  # fmt: skip
TEXTS = [
    "How many people live in Berlin?",
    "",
    "  Zoë's CAFÉ serves crème brûlée,\tand 寿司 too 🙂  \n",
    "The whimbrel breeds in the subarctic and winters on the coasts of Africa. " * 3,
    "Ｆｕｌｌ ｗｉｄｔｈ, ﬁ ligatures, and a [SEP] or </s> in the text",  # noqa: RUF001
    "word " * 270,
]
TOO_LONG = "A sentence that is repeated until it is far too long. " * 80


def write_model(folder, model_type, head="AutoModel", **changes):
    import transformers

    values, tokenizer = TYPES[model_type]
    config = transformers.AutoConfig.for_model(model_type, **SIZES | values | changes)
    seed_weights(getattr(transformers, head).from_config(config)).save_pretrained(folder)
    for file in Path(open_checkpoint(tokenizer, with_weights=False).folder).iterdir():
        if file.name.startswith(("token", "special", "vocab", "merges", "sentencepiece")):
            shutil.copyfile(file, folder / file.name)
    edit_json(folder / "tokenizer_config.json", model_max_length=MAX_TOKENS, chat_template=None)
    if model_type == "modernbert":
        edit_json(folder / "tokenizer_config.json", tokenizer_class="RobertaTokenizer", pad_token="<pad>")
    return folder


def write_embedder(folder, model_type, mode="mean", normalizes=True, dense=(), include_prompt=True, **changes):
    """In the form that most of the hub has. `dense` lists the outputs and the activation of each such module."""
    import torch
    from safetensors.torch import save_file

    write_model(folder, model_type, **changes)
    if model_type == "qwen3":  # as Qwen3-Embedding's, its tokenizer ends each text
        end = {"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}}
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        known = {"<|endoftext|>": {"id": "<|endoftext|>", "ids": [0], "tokens": ["<|endoftext|>"]}}
        ending = dict(type="TemplateProcessing", single=[first, end], pair=[first, second, end], special_tokens=known)
        edit_json(folder / "tokenizer.json", post_processor=ending)
    switches = {f"pooling_mode_{each}": True for each in mode.replace("mean", "mean_tokens", mode == "mean").split()}
    width, kinds = SIZES["hidden_size"] * len(switches), ["Transformer", "Pooling"]
    pooling = {"word_embedding_dimension": SIZES["hidden_size"], "pooling_mode_mean_tokens": False, **switches}
    edit_json(folder / "1_Pooling/config.json", **pooling, include_prompt=include_prompt)
    for num_outputs, activation in dense:
        own = folder / f"{len(kinds)}_Dense"
        edit_json(own / "config.json", in_features=width, out_features=num_outputs, activation_function=activation)
        linear = seed_weights(torch.nn.Linear(width, num_outputs))
        save_file({f"linear.{name}": each for name, each in linear.state_dict().items()}, own / "model.safetensors")
        width, kinds = num_outputs, [*kinds, "Dense"]
    modules = [
        dict(idx=at, name=str(at), path=f"{at}_{kind}" if at else "", type=f"sentence_transformers.models.{kind}")
        for at, kind in enumerate(kinds + ["Normalize"] * normalizes)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    edit_json(folder / "config_sentence_transformers.json", prompts={"query": "Represent this query: "})
    return folder


def write_cross_encoder(folder, model_type, **changes):
    return write_model(folder, model_type, "AutoModelForSequenceClassification", num_labels=1, **changes)


def edit_json(path, **changes):
    path.parent.mkdir(exist_ok=True)
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(values | changes))


TANH, IDENTITY = "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"
EMBEDDERS = {
    "bert": dict(model_type="bert", mode="cls_token"),
    "bert_dense": dict(model_type="bert", mode="cls_token max_tokens weightedmean_tokens mean_sqrt_len_tokens",
                       dense=[(40, TANH), (24, IDENTITY)], normalizes=False, include_prompt=False),
    "roberta": dict(model_type="roberta"),
    "xlm-roberta": dict(model_type="xlm-roberta", mode="cls_token"),
    "modernbert": dict(model_type="modernbert"),
    "nomic_bert": dict(model_type="nomic_bert"),
    "qwen3": dict(model_type="qwen3", mode="lasttoken"),
}  # fmt: skip
CROSS_ENCODERS = {
    "xlm-roberta": dict(model_type="xlm-roberta"),
    "modernbert": dict(model_type="modernbert", classifier_pooling="mean"),
    "modernbert_biased": dict(model_type="modernbert", norm_bias=True, mlp_bias=True, attention_bias=True,
                              classifier_bias=True),
}  # fmt: skip
