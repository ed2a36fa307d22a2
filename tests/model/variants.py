"""Small seeded checkpoints of every family, which transformers writes. The GPU can run all their shapes."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers
from safetensors.torch import load_file, save_file

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SIZES = {"vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 512}
# With so short an original context, the test's tokens meet all three bands of frequencies.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 50 for pair in range(36)],
    "long_factor": [1.5 + pair / 4 for pair in range(36)],
}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 32,
}
AS_IN_MEMORY = {"save_original_format": False}
# With the name that transformers' glm has for each.
CHATGLM_SETTINGS = {
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_layers": "num_hidden_layers",
    "padded_vocab_size": "vocab_size",
    "seq_length": "max_position_embeddings",
    "ffn_hidden_size": "intermediate_size",
    "kv_channels": "head_dim",
    "multi_query_group_num": "num_key_value_heads",
    "layernorm_epsilon": "rms_norm_eps",
    "add_qkv_bias": "attention_bias",
}


@dataclass
class Variant:
    model_type: str
    settings: dict
    stored: str = "bf16"
    save_options: dict = field(default_factory=dict)
    old_spelling: bool = False
    claims_tied: bool = False  # config.json ties a head that the files hold apart
    bare: bool = False  # saved without the head and the prefix, as the first GPT-2 was
    attention: str = "sdpa"  # transformers caps scores only in "eager", where it adds Falcon's ALiBi twice
    republish: Callable | None = None  # turns the config and tensors into a form that transformers cannot read


def llama_like(num_heads, num_kv_heads, head_size, **settings):
    heads = {"num_attention_heads": num_heads, "num_key_value_heads": num_kv_heads, "head_dim": head_size}
    return {"intermediate_size": 192, **heads, **settings}


def falcon(num_heads, **settings):
    return {"num_attention_heads": num_heads, "hidden_size": 64 * num_heads, "ffn_hidden_size": 192, **settings}


def gemma3(**settings):
    layer_types = ["sliding_attention", "full_attention", "sliding_attention"]
    rest = {"num_hidden_layers": 3, "layer_types": layer_types, "rope_parameters": GEMMA3_ROPE, **settings}
    return llama_like(2, 1, 64, query_pre_attn_scalar=80, **rest)


def as_refined_web(config, tensors):
    names = {"num_attention_heads": "n_head", "num_hidden_layers": "n_layer", "num_kv_heads": "n_head_kv"}
    del config["new_decoder_architecture"], config["num_ln_in_parallel_attn"]
    return {names.get(key, key): value for key, value in config.items()} | {"model_type": "RefinedWeb"}, tensors


def as_chatglm(name, rope_ratio):
    """ChatGLM2, ChatGLM3 and the first GLM-4 have the maths of transformers' glm, under other names."""
    modules = {
        "model.embed_tokens": "transformer.embedding.word_embeddings",
        "model.layers": "transformer.encoder.layers",
        "model.norm": "transformer.encoder.final_layernorm",
        "lm_head": "transformer.output_layer",
        "self_attn.q_proj": "self_attention.query_key_value",
        "self_attn.o_proj": "self_attention.dense",
        "gate_up_proj": "dense_h_to_4h",
        "down_proj": "dense_4h_to_h",
    }

    def republish(config, tensors):
        renamed = {"transformer.rotary_pos_emb.inv_freq": torch.ones(16)}
        for key, tensor in tensors.items():
            if "q_proj" in key:
                tensor = torch.cat([tensors[key.replace("q_proj", f"{part}_proj")] for part in "qkv"])
            if "k_proj" not in key and "v_proj" not in key:
                for old, new in modules.items():
                    key = key.replace(old, new)
                renamed[key] = tensor
        own = {"model_type": "chatglm", "_name_or_path": name, "rope_ratio": rope_ratio, "multi_query_attention": True}
        return own | {key: config[source] for key, source in CHATGLM_SETTINGS.items()}, renamed

    return republish


VARIANTS = {
    "llama2": Variant("llama", llama_like(2, 2, 64, rms_norm_eps=0.05), stored="fp16", claims_tied=True),
    "llama3-sharded": Variant(
        "llama",
        llama_like(4, 1, 128, rope_parameters=LLAMA3_ROPE),
        save_options={"max_shard_size": "200KB"},
        old_spelling=True,
    ),
    "llama-tied-group3": Variant(
        "llama", llama_like(6, 2, 64, hidden_size=192, tie_word_embeddings=True, rope_parameters=LLAMA3_ROPE)
    ),
    "llama-mqa-biases": Variant(
        "llama", llama_like(2, 1, 64, attention_bias=True, mlp_bias=True, vocab_size=501), stored="fp32"
    ),
    "qwen2-group7": Variant("qwen2", llama_like(7, 1, 64, rope_theta=1e6, tie_word_embeddings=True), old_spelling=True),
    "qwen2-window-yarn": Variant(
        "qwen2",
        llama_like(
            2, 1, 64, use_sliding_window=True, sliding_window=64, max_window_layers=1, rope_parameters=YARN_ROPE
        ),
        old_spelling=True,
    ),
    "qwen3": Variant("qwen3", llama_like(4, 2, 128, rope_theta=1e6)),
    "qwen3-biases": Variant("qwen3", llama_like(2, 1, 64, attention_bias=True, tie_word_embeddings=True)),
    "gpt2": Variant("gpt2", {"n_head": 2, "vocab_size": 333}, stored="fp32", bare=True),
    "gpt2-untied-erf": Variant(
        "gpt2", {"n_head": 1, "n_inner": 320, "activation_function": "gelu", "tie_word_embeddings": False}
    ),
    "mistral": Variant("mistral", llama_like(4, 2, 64, sliding_window=63)),
    "phi3-longrope": Variant(
        "phi3",
        llama_like(2, 1, 96, hidden_size=192, original_max_position_embeddings=128, rope_parameters=LONG_ROPE)
        | {"sliding_window": 190},
    ),
    "gemma2": Variant(
        "gemma2",
        llama_like(2, 1, 256, sliding_window=65, query_pre_attn_scalar=144)
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        old_spelling=True,
        attention="eager",
    ),
    "gemma3-text": Variant("gemma3_text", gemma3(sliding_window=62)),
    "gemma3-multimodal": Variant("gemma3", gemma3(sliding_window=9)),
    "gemma3-nested": Variant("gemma3", gemma3(sliding_window=128), save_options=AS_IN_MEMORY),
    "mixtral": Variant("mixtral", llama_like(2, 1, 64, num_local_experts=8, sliding_window=100)),
    "mixtral-stacked": Variant("mixtral", llama_like(2, 2, 64, num_local_experts=4), save_options=AS_IN_MEMORY),
    "qwen3-moe": Variant(
        "qwen3_moe",
        llama_like(4, 2, 64, num_experts=16, num_experts_per_tok=5, moe_intermediate_size=96, norm_topk_prob=True),
    ),
    "qwen3-moe-some-dense": Variant(
        "qwen3_moe",
        llama_like(2, 1, 64, num_experts=6, num_experts_per_tok=2, moe_intermediate_size=64)
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        save_options=AS_IN_MEMORY,
    ),
    "gptj": Variant("gptj", {"hidden_size": 256, "n_head": 1, "n_inner": 192}, stored="fp16", attention="eager"),
    "gpt-neox": Variant("gpt_neox", {"hidden_size": 160, "num_attention_heads": 2, "intermediate_size": 192}),
    "gpt-neox-in-turn": Variant(
        "gpt_neox",
        {"num_attention_heads": 2, "intermediate_size": 192, "use_parallel_residual": False, "rotary_pct": 1.0},
        save_options=AS_IN_MEMORY,
    ),
    "falcon-7b": Variant("falcon", falcon(3)),
    "falcon-11b": Variant("falcon", falcon(2, new_decoder_architecture=True, num_ln_in_parallel_attn=1)),
    "falcon-40b": Variant("falcon", falcon(4, new_decoder_architecture=True, num_kv_heads=2, bias=True)),
    "falcon-refined-web": Variant(
        "falcon", falcon(2, new_decoder_architecture=True, num_kv_heads=2), republish=as_refined_web
    ),
    "falcon-alibi": Variant("falcon", falcon(3, alibi=True, multi_query=False, parallel_attn=False, bias=True)),
    "glm": Variant("glm", llama_like(4, 2, 64)),
    "glm4": Variant("glm4", llama_like(2, 1, 128, attention_bias=False)),
    "chatglm2": Variant(
        "glm",
        llama_like(2, 1, 64, rope_parameters={"rope_type": "linear", "factor": 16.0}),
        republish=as_chatglm("THUDM/chatglm2-6b-32k", 16),
    ),
    "chatglm3": Variant("glm", llama_like(4, 2, 64, rope_theta=5e5), republish=as_chatglm("THUDM/chatglm3-6b-32k", 50)),
}


def keep_experts_apart(model, num_experts):
    """Rounding can swap two experts whose logits are close, and would then decide every comparison. So routers read
    only the start of the residual, where embeddings hold evenly spaced values and no layer writes."""
    table = model.get_input_embeddings().weight
    table[:, :num_experts] = torch.rand(len(table), num_experts).argsort() / num_experts - 0.5
    for name, parameter in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            parameter[..., :num_experts, :] = 0
        elif "post_attention_layernorm" in name:
            parameter[:num_experts] = 1
        elif name.endswith("mlp.gate.weight"):
            parameter[:] = 3 * torch.eye(*parameter.shape)[torch.randperm(num_experts)]


@torch.no_grad()
def make_model(variant):
    torch.manual_seed(1)
    settings = json.loads(json.dumps(SIZES | variant.settings))  # a deep copy, since transformers edits it
    settings |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    if variant.model_type == "gemma3":
        settings = {"text_config": settings, "vision_config": VISION, "mm_tokens_per_image": 4}
    config = transformers.AutoConfig.for_model(variant.model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Fresh models have gains of 1, biases of 0 and nearly uniform attention, all of which would hide faults.
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2:
            torch.nn.init.normal_(parameter, std=0.1)
        else:
            is_offset = name.endswith("bias") or variant.model_type.startswith("gemma")
            torch.nn.init.normal_(parameter, mean=0 if is_offset else 1, std=0.3)
    if hasattr(config, "num_experts_per_tok"):
        keep_experts_apart(model, config.num_experts)
    return model.to(DTYPES[variant.stored])


def write_checkpoint(variant, folder):
    """Writes the folder for transformers, and returns the one for Tessera, which is most often the same."""
    model = make_model(variant)
    (model.base_model if variant.bare else model).save_pretrained(folder, **variant.save_options)

    saved = json.loads((folder / "config.json").read_text())
    if variant.old_spelling:
        rope = saved.pop("rope_parameters")
        saved |= {"torch_dtype": saved.pop("dtype"), "rope_theta": rope.pop("rope_theta")}
        saved["rope_scaling"] = None if rope["rope_type"] == "default" else {"type": rope.pop("rope_type"), **rope}
        saved.pop("layer_types", None)
    if variant.claims_tied:
        saved["tie_word_embeddings"] = True
    (folder / "config.json").write_text(json.dumps(saved))
    if not variant.republish:
        return folder

    config, tensors = variant.republish(saved, load_file(folder / "model.safetensors"))
    folder /= "republished"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder
