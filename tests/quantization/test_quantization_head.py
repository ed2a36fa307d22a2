"""The head of a quantized 16-bit model, which the CPU rounds to 8 bits and a GPU leaves as it is."""

import json
import subprocess

import pytest
import torch
from quantization_support import (
    logprobs_of,
    open_model,
    projections,
    read_tensors,
    rms,
    round_symmetric,
    write_variant,
)


@pytest.mark.parametrize("tied", [False, True])
def test_only_the_cpu_rounds_the_head_and_a_table_tied_to_it(tied, device, program, plain, tmp_path):
    source = plain("llama", torch.bfloat16, tie_word_embeddings=tied)
    head = "model.embed_tokens.weight" if tied else "lm_head.weight"
    tensors = read_tensors(source)
    # One large column, which the last norm silences, makes each row's codes so coarse that nothing else hides them.
    tensors[head][:, 0] = 8
    tensors["model.norm.weight"][0] = 0
    folder = write_variant(source, tmp_path / "stored", tensors)

    def truth(name, rounded):
        values = tensors | {key: round_symmetric(tensors[key].float(), "int8") for key in rounded}
        return logprobs_of(open_model(write_variant(source, tmp_path / name, values)))

    layers = [f"{module}.weight" for module in projections(tensors)]
    with_plain_head, with_rounded_head = truth("plain", layers), truth("rounded", [*layers, head])
    ours = program.logprobs(folder, "--quantize", "w8a16", device=device)
    expected = with_rounded_head if device == "cpu" else with_plain_head
    assert rms(ours - expected) < rms(with_rounded_head - with_plain_head) / 3


@pytest.mark.hub
@pytest.mark.acceptance
@pytest.mark.parametrize("flags", [[], ["--quantize=w8a16"], ["--quantize=w4a16"]])
def test_the_cpus_roundings_move_perplexity_less_than_half_a_percent(flags, tessera, corpus, tmp_path):
    """In fp32 the same codes meet unrounded inputs, an fp32 cache and a plain head."""
    text = tmp_path / "text.txt"
    # All 77,000 tokens: on 6,000, the sample alone moves the change by nearly as much as the limit.
    text.write_text("".join(path.read_text("utf-8-sig") for path in sorted((corpus / "text").iterdir())))

    def perplexity(dtype):
        command = [tessera, "perplexity", "HuggingFaceTB/SmolLM2-135M-Instruct", text, "--context=512", "--json"]
        return json.loads(subprocess.check_output([*command, "--device=cpu", f"--dtype={dtype}", *flags]))["perplexity"]

    assert perplexity("bf16") == pytest.approx(perplexity("fp32"), rel=0.005)
