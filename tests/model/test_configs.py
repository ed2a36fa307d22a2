"""What config.json means, against what transformers makes of the same file."""

import json
import subprocess

import pytest
import torch
import transformers
from variants import CHATGLM_SETTINGS

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}

# Each has one layer unless its defaults are the point, which keeps transformers quick.
CONFIGS = {
    "llama-defaults": {"model_type": "llama"},
    "qwen2-defaults": {"model_type": "qwen2"},
    "qwen3-defaults": {"model_type": "qwen3", "hidden_size": 1024},
    "gpt2-defaults": {"model_type": "gpt2"},
    "gpt2-aliases": {"model_type": "gpt2", "hidden_size": 96, "num_hidden_layers": 1, "max_position_embeddings": 77},
    "default-kv-heads": {"model_type": "qwen2", "num_hidden_layers": 1, "num_attention_heads": 64},
    "null-kv-heads": {
        "model_type": "qwen2",
        "num_hidden_layers": 1,
        "num_attention_heads": 64,
        "num_key_value_heads": None,
    },
    **{
        f"{family}-defaults": {"model_type": family}
        for family in ["mistral", "mixtral", "phi3", "gemma2", "gemma3_text", "qwen3_moe", "gptj", "gpt_neox", "falcon"]
        + ["glm", "glm4"]
    },
    "old-gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 4,
        "sliding_window_pattern": 3,
        "rope_theta": 3e5,
        "rope_local_base_freq": 700,
        "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    },
    "old-neox": {"model_type": "gpt_neox", "num_hidden_layers": 1, "rotary_pct": 0.5, "rotary_emb_base": 777},
    "old-longrope": {
        "model_type": "phi3",
        "num_hidden_layers": 1,
        "max_position_embeddings": 131072,
        "rope_scaling": {"type": "yarn", "short_factor": [1.1] * 48, "long_factor": list(range(1, 49))},
    },
    "qwen3-windows": {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 99},
    "qwen3-moe-windows": {"model_type": "qwen3_moe", "num_hidden_layers": 2, "use_sliding_window": True},
    **{
        name: {"model_type": "llama", "num_hidden_layers": 1, "max_position_embeddings": 131072, **settings}
        for name, settings in {
            "old-theta": {"rope_theta": 500000, "rope_scaling": None},
            "new-theta": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
            "both-thetas": {"rope_theta": 5e4, "rope_parameters": {"rope_theta": 1e5}, "head_dim": 64},
            "old-llama3": {"rope_theta": 5e5, "rope_scaling": {"type": "llama3", **LLAMA3}},
            "new-llama3": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}, "head_dim": 64},
            "uneven-llama3": {
                "rope_theta": 123456.7,
                "head_dim": 80,
                "rope_scaling": {"rope_type": "llama3", "factor": 3.3, "low_freq_factor": 1.7, "high_freq_factor": 90},
            },
            "linear": {"rope_scaling": {"type": "linear", "factor": 2.5}},
            "yarn": {"rope_theta": 1e6, "rope_scaling": YARN},
            "tuned-yarn": {"rope_scaling": YARN | {"beta_fast": 20, "beta_slow": 2, "truncate": False}},
            "weighted-yarn": {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
            "fixed-yarn": {"rope_scaling": YARN | {"attention_factor": 1.5}},
        }.items()
    },
}


@pytest.fixture(autouse=True)
def correctly_rounded_powers(monkeypatch):
    """PyTorch's scalar `number ** tensor` gives these values; its SIMD versions differ in a few last bits."""

    def power(exponents, base):
        return (torch.tensor(base, dtype=torch.float32).double() ** exponents.double()).float()

    monkeypatch.setattr(torch.Tensor, "__rpow__", power)


def load_text_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def ropes_of(model):
    """The magnitude and frequencies of the usual RoPE, the local one, and LongRoPE's long one."""
    config, rotary = model.config, getattr(model.base_model, "rotary_emb", None)
    if config.model_type == "gptj":
        return [[1, *(1 / 10000 ** (torch.arange(0, config.rotary_dim, 2) / config.rotary_dim)).tolist()], [], []]
    if rotary is None:
        return [[], [], []]
    rotary = type(rotary)(config)

    def read(prefix):
        magnitude = torch.tensor(getattr(rotary, f"{prefix}attention_scaling"), dtype=torch.float32)
        return [magnitude.item(), *getattr(rotary, f"{prefix}inv_freq").tolist()]

    if config.model_type == "gemma3_text":
        return [read("full_attention_"), read("sliding_attention_"), []]
    short = read("")
    rotary(torch.zeros(1), torch.tensor([[config.max_position_embeddings - 1]]))
    return [short, [], read("") if rotary.rope_type == "longrope" else []]


def windows_of(config):
    window = getattr(config, "sliding_window", None) or 0
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if each == "sliding_attention" and window < config.max_position_embeddings else 0 for each in types]


def assert_matches_transformers(build_dir, folder, model):
    result = subprocess.run([build_dir / "dump_spec", folder], capture_output=True, text=True, timeout=30)
    assert result.returncode == 0, result.stderr
    sizes, windows, *ropes = ([float(text) for text in line.split()] for line in result.stdout.splitlines())
    assert sizes == [model.num_parameters(), model.config.max_position_embeddings], folder
    assert windows == windows_of(model.config), folder
    assert ropes == ropes_of(model), folder


@pytest.mark.parametrize("name", CONFIGS)
def test_sizes_windows_and_rope_equal_those_of_transformers(name, build_dir, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    assert_matches_transformers(build_dir, tmp_path, load_text_model(tmp_path))


# What `info` must name for each published config that it refuses.
REFUSED = {
    "DeepSeek-R1": 'model_type = "deepseek_v3"',
    "Kimi-K2.5": 'model_type = "kimi_k25"',
    "Llama-4-Scout-FP8-dynamic-compressed-tensors": 'model_type = "llama4"',
    "Phi-3.5-MoE-instruct": 'model_type = "phimoe"',
    "Qwen2-VL-2B-Instruct-AWQ": 'model_type = "qwen2_vl"',
    "Qwen3-235B-A22B-NVFP4": "NVFP4",
    "gemma-7b": 'model_type = "gemma"',
    "gpt-oss-20b": 'model_type = "gpt_oss"',
}


def count_as_glm(config):
    """transformers lacks chatglm, but its glm has the same parameters."""
    sizes = {ours: config[theirs] for theirs, ours in CHATGLM_SETTINGS.items()}
    with torch.device("meta"):
        return transformers.GlmForCausalLM(transformers.GlmConfig(pad_token_id=0, **sizes)).num_parameters()


def test_info_counts_every_published_config_or_names_what_it_lacks(tessera, build_dir, corpus):
    files = sorted(corpus.glob("configs/*/config.json"))
    assert len(files) > len(REFUSED)
    for file in files:
        folder, config = file.parent, json.loads(file.read_text())
        command = [tessera, "info", folder, "--device", "cpu", "--json"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=30)
        if folder.name in REFUSED:
            assert result.returncode == 1 and REFUSED[folder.name] in result.stderr, (folder, result.stderr)
            continue
        assert result.returncode == 0, result.stderr
        facts = json.loads(result.stdout)
        assert ("only its text model" in facts.get("notice", "")) == ("vision_config" in config), folder
        count = facts["num_parameters"]
        if config["model_type"] == "chatglm":
            assert count == count_as_glm(config), folder
        else:
            model = load_text_model(folder)
            assert count == model.num_parameters(), folder
            assert_matches_transformers(build_dir, folder, model)
