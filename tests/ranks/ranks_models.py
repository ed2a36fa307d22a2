"""Seeded checkpoints whose sizes are awkward to divide."""

import torch
from quantization_support import write_model, write_variant
from safetensors.torch import save_file
from test_quantization_loading import FORMATS, stored_as

# Stages cannot have equally many layers, nor ranks equally many ids. Halving 384 inputs cuts a group of 128.
SIZES = {"num_hidden_layers": 3, "vocab_size": 259, "intermediate_size": 384}


def write(name, folder):
    """`name` is dense, experts, or one of the quantized FORMATS."""
    if name == "dense":
        return write_model(folder, **SIZES, num_key_value_heads=1, tie_word_embeddings=True)
    if name == "experts":
        return write_model(folder, "mixtral", **SIZES | {"intermediate_size": 128})
    format = FORMATS[name]
    source = write_model(folder, format.family, **SIZES | ({"intermediate_size": 256} if format.inputs else {}))
    return write_variant(source, folder, stored_as(format, source)[0], quantization_config=format.settings)


def write_adapters(folder):
    """The flags that load a LoRA of every projection of the dense model, and a tuned prompt."""
    torch.manual_seed(3)
    shapes = {"self_attn.q": (256, 128), "self_attn.k": (64, 128), "self_attn.v": (64, 128), "self_attn.o": (128, 256)}
    shapes |= {"mlp.gate": (384, 128), "mlp.up": (384, 128), "mlp.down": (128, 384)}
    lora = {
        f"base_model.model.model.layers.{layer}.{module}_proj.lora_{factor}.weight": 0.1 * torch.randn(shape)
        for layer in range(3)
        for module, (outputs, inputs) in shapes.items()
        for factor, shape in {"A": (4, inputs), "B": (outputs, 4)}.items()
    }
    adapters = {
        "lora": ('{"peft_type": "LORA", "r": 4}', lora),
        "tuned": (
            '{"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 5}',
            {"prompt_embeddings": torch.randn(5, 128)},
        ),
    }
    for name, (config, tensors) in adapters.items():
        (folder / name).mkdir()
        (folder / name / "adapter_config.json").write_text(config)
        save_file(tensors, folder / name / "adapter_model.safetensors")
    return [f"--adapter={name}={folder / name}" for name in adapters]
