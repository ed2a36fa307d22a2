"""Finds the first layer at which Tessera and transformers differ on a model.

Both run the same random tokens through the model's first few layers and then its final norm and head. The number of
layers is bisected until the logits first disagree.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.models.falcon.modeling_falcon import build_alibi_tensor

NUM_SAMPLES = 4


def unrounded_alibi(mask, num_heads, dtype):
    """Falcon's slopes times the positions, which transformers rounds to bf16 even in an fp32 model."""
    slopes = build_alibi_tensor(torch.ones(1, 2, dtype=torch.long), num_heads, dtype)[..., 1:]
    return slopes * torch.arange(mask.shape[1])


@mock.patch(f"{build_alibi_tensor.__module__}.build_alibi_tensor", unrounded_alibi)
def their_logits(model, tokens, num_layers):
    decoder = model.get_decoder()
    name = "h" if hasattr(decoder, "h") else "layers"
    layers = getattr(decoder, name)
    setattr(decoder, name, layers[:num_layers])
    try:
        with torch.inference_mode():
            return model(torch.tensor([tokens]), use_cache=False, logits_to_keep=NUM_SAMPLES).logits[0]
    finally:
        setattr(decoder, name, layers)


def our_logits(command, tokens, num_layers):
    """A prefill, then decoding."""
    slices = [tokens[: 1 - NUM_SAMPLES], *([token] for token in tokens[1 - NUM_SAMPLES :])]
    steps = "\n".join(" ".join(map(str, [0, 1, len(each), *each])) for each in slices)
    output = subprocess.run(
        [*command, "--layers", str(num_layers)], input=steps.encode(), stdout=subprocess.PIPE, check=True
    ).stdout
    return torch.frombuffer(bytearray(output), dtype=torch.float32).reshape(NUM_SAMPLES, -1)


def first_differing_layer(command, model, num_tokens, tolerance):
    """The layer's index, or None. `command` is dump_logits with its first three arguments."""
    config = model.config.get_text_config()
    tokens = torch.randint(config.vocab_size, [num_tokens], generator=torch.Generator().manual_seed(0)).tolist()

    def agree(num_layers):
        truth = their_logits(model, tokens, num_layers)
        error = (our_logits(command, tokens, num_layers) - truth).norm() / truth.norm()
        print(f"through layer {num_layers - 1}: relative error {error:.1e}")
        return error <= tolerance

    good, bad = 0, config.num_hidden_layers
    if agree(bad):
        return None
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if agree(middle) else (good, middle)
    return bad - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--program", type=Path, default=Path("build/dump_logits"))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], default="fp32", help="Tessera's")
    parser.add_argument("--tokens", type=int, default=64, help="use more than the window, if the model has one")
    parser.add_argument("--tolerance", type=float, help="of the relative error: 1e-4 in fp32, and otherwise 5e-2")
    arguments = parser.parse_args()
    if arguments.tokens < NUM_SAMPLES:
        parser.error(f"--tokens must be at least {NUM_SAMPLES}")

    # transformers caps scores only in its eager attention, where it adds Falcon's ALiBi twice.
    has_alibi = getattr(transformers.AutoConfig.from_pretrained(arguments.folder), "alibi", False)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.folder, dtype=torch.float32, attn_implementation="sdpa" if has_alibi else "eager"
    )
    command = [arguments.program, arguments.folder, arguments.device, arguments.dtype]
    tolerance = arguments.tolerance or (1e-4 if arguments.dtype == "fp32" else 5e-2)
    layer = first_differing_layer(command, model, arguments.tokens, tolerance)
    if layer is None:
        print("The logits agree.")
    elif layer == 0:
        sys.exit("Layer 0 differs, or else the embeddings, the final norm or the head.")
    else:
        sys.exit(f"Layer {layer} is the first that differs.")


if __name__ == "__main__":
    main()
