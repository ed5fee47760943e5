"""Seeded tiny checkpoints of the hybrid families, at sizes that no tile or strip divides."""

SIZES = dict(vocab_size=1003, hidden_size=96, intermediate_size=202, num_attention_heads=8, num_key_value_heads=2,
             max_position_embeddings=2048, bos_token_id=1, eos_token_id=2)  # fmt: skip
ROPE = dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25, mrope_section=[2, 1, 1],
            mrope_interleaved=True)  # fmt: skip
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=512)
QWEN = SIZES | dict(head_dim=32, num_hidden_layers=4, linear_num_key_heads=2, linear_num_value_heads=4,
                    linear_key_head_dim=18, linear_value_head_dim=21, rope_parameters=ROPE)  # fmt: skip
QWEN_EXPERTS = dict(num_experts=8, num_experts_per_tok=3, moe_intermediate_size=76, shared_expert_intermediate_size=54)
ALTERNATING = ["linear_attention", "full_attention", "linear_attention"]
LFM2 = SIZES | dict(hidden_size=112, num_hidden_layers=3, norm_eps=1e-3, layer_types=["conv", "full_attention", "conv"])
GRANITE = SIZES | dict(num_hidden_layers=3, layer_types=ALTERNATING, shared_intermediate_size=110, mamba_n_heads=8,
                       mamba_d_state=18, mamba_chunk_size=16, embedding_multiplier=12.0, attention_multiplier=0.1,
                       residual_multiplier=0.3, logits_scaling=0.5, position_embedding_type="nope",
                       tie_word_embeddings=True)  # fmt: skip
NEMOTRON = SIZES | dict(head_dim=20, mamba_num_heads=8, mamba_head_dim=19, n_groups=4, ssm_state_size=18,
                        chunk_size=16, layer_norm_epsilon=1e-3)  # fmt: skip
NEMOTRON_EXPERTS = dict(n_routed_experts=8, num_experts_per_tok=3, moe_intermediate_size=76,
                        moe_shared_expert_intermediate_size=54, routed_scaling_factor=2.5)  # fmt: skip
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", QWEN | dict(tie_word_embeddings=True)),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN | QWEN_EXPERTS | dict(num_hidden_layers=3, layer_types=ALTERNATING,
                    linear_num_value_heads=2, attention_bias=True, rope_parameters=ROPE | YARN)),
    "qwen3_next": ("qwen3_next", QWEN | QWEN_EXPERTS | dict(num_hidden_layers=3, full_attention_interval=2,
                   mlp_only_layers=[1], linear_conv_kernel_dim=3, linear_num_value_heads=6, norm_topk_prob=False,
                   rope_parameters=dict(rope_type="default", rope_theta=1e5, partial_rotary_factor=0.5))),
    "lfm2": ("lfm2", LFM2 | dict(conv_bias=True, block_multiple_of=6, block_ffn_dim_multiplier=1.3)),
    "lfm2_moe": ("lfm2_moe", LFM2 | dict(conv_L_cache=4, num_dense_layers=1, num_experts=8, num_experts_per_tok=3,
                 moe_intermediate_size=76, routed_scaling_factor=1.5, tie_word_embeddings=False)),
    "granite_hybrid": ("granitemoehybrid", GRANITE | dict(num_local_experts=0, num_experts_per_tok=0)),
    "granite_hybrid_moe": ("granitemoehybrid", GRANITE | dict(num_local_experts=8, num_experts_per_tok=3,
                           intermediate_size=76, mamba_n_groups=2, mamba_d_conv=3, mamba_proj_bias=True,
                           mamba_conv_bias=False, position_embedding_type="rope")),
    "nemotron_h": ("nemotron_h", NEMOTRON | dict(hybrid_override_pattern="M-M*-")),
    "nemotron_h_moe": ("nemotron_h", NEMOTRON | NEMOTRON_EXPERTS | dict(hybrid_override_pattern="ME*EM", n_group=2)),
    "nemotron_h_latent": ("nemotron_h", NEMOTRON | NEMOTRON_EXPERTS | dict(hybrid_override_pattern="M*E",
                          moe_latent_size=40, use_bias=True)),
}  # fmt: skip


def seed_recurrence(model):
    """After `seed_weights`, whose states would fade within two tokens. These last from one token to a hundred."""
    import torch

    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in [*model.named_parameters(), *model.named_buffers()]:
            if name.endswith("A_log"):
                weight.copy_(torch.linspace(-4.5, 1, len(weight)).roll(1))
            elif name.endswith(("expert_bias", "e_score_correction_bias")):
                weight.copy_(0.2 * torch.randn(weight.shape, generator=generator))
        for module in model.modules():
            if type(module).__name__ in ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm", "Qwen3NextRMSNorm"):
                module.weight -= 1  # they add it again
    return model


def write_hybrid(name, folder, **changes):
    """Without a tokenizer."""
    from transformers import AutoConfig, AutoModelForCausalLM

    from tests.checkpoints import seed_weights

    model_type, values = HYBRIDS[name]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **values | changes))
    seed_recurrence(seed_weights(model)).bfloat16().save_pretrained(folder)
    return folder
