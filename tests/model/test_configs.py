"""What config.json means, against what transformers makes of the same file."""

import json
import subprocess

import pytest
import torch
import transformers

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}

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
        }.items()
    },
}


@pytest.fixture(autouse=True)
def correctly_rounded_powers(monkeypatch):
    """PyTorch's scalar `number ** tensor` gives these values; its SIMD versions differ in a few last bits."""

    def power(exponents, base):
        return (torch.tensor(base, dtype=torch.float32).double() ** exponents.double()).float()

    monkeypatch.setattr(torch.Tensor, "__rpow__", power)


def dump_spec(build_dir, folder):
    return subprocess.run([build_dir / "dump_spec", folder], capture_output=True, text=True, timeout=30)


def assert_matches_transformers(result, folder):
    assert result.returncode == 0, result.stderr
    sizes, frequencies = result.stdout.splitlines()
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert sizes == f"{model.num_parameters()} {config.max_position_embeddings}", folder

    rotary = getattr(model.base_model, "rotary_emb", None)
    expected = type(rotary)(config).inv_freq.tolist() if rotary else []
    assert [float(text) for text in frequencies.split()] == expected, folder


@pytest.mark.parametrize("name", CONFIGS)
def test_sizes_and_rope_frequencies_equal_those_of_transformers(name, build_dir, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    assert_matches_transformers(dump_spec(build_dir, tmp_path), tmp_path)


def test_every_published_config_is_understood_or_refused_by_name(build_dir, corpus):
    outcomes = set()
    for file in sorted(corpus.glob("configs/*/config.json")):
        config = json.loads(file.read_text())
        result = dump_spec(build_dir, file.parent)
        if config["model_type"] not in ("llama", "qwen2", "qwen3", "gpt2"):
            outcomes.add("family")
            assert f'model_type = "{config["model_type"]}"' in result.stderr, file
        elif "quantization_config" in config:
            outcomes.add("quantized")
            assert "quantization_config" in result.stderr, file
        else:
            outcomes.add("understood")
            assert_matches_transformers(result, file.parent)
    assert outcomes == {"family", "quantized", "understood"}
