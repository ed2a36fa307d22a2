"""Any division of a model gives what one process does, which other tests hold to transformers."""

import copy
import functools
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from cli_support import json_lines
from ranks_support import BOTH, CRAMPED, PP2, TP2, answers, assert_same, error_of, plain_requests, varied_requests

INT4 = "gptq-zeros-act-order"


@pytest.fixture(scope="session")
def alone(cli):
    return functools.cache(lambda folder, *flags: answers(cli, folder, varied_requests(), *CRAMPED, *flags))


@pytest.mark.parametrize("split", [TP2, PP2, BOTH], ids="".join)
@pytest.mark.parametrize("name", ["dense", "experts", INT4])
def test_ranks_give_one_processs_logits_with_beams_and_speculation(name, split, cli, model, alone):
    folder = model(name)
    draft = f"--draft={folder}" if name == "dense" else "--draft=ngram"
    result = cli("batch", folder, "-", *CRAMPED, draft, *split, stdin=json_lines(varied_requests()))
    assert re.search(r"Accepted [1-9]\d* of", result.stderr)
    ours = [json.loads(line)["choices"] for line in result.stdout.splitlines()]
    # A pipeline changes no sum.
    assert_same(ours, alone(folder), 0 if split == PP2 else 1e-4)


def test_four_ranks_share_one_kv_head_and_every_adapter(cli, model, tmp_path):
    from ranks_models import write_adapters

    flags = (*CRAMPED, *write_adapters(tmp_path))
    requests = [request | name for request in plain_requests() for name in ({}, {"model": "lora"}, {"model": "tuned"})]
    expected = answers(cli, model("dense"), requests, *flags)
    assert len({str(choices) for choices in expected}) == len(requests)
    assert_same(answers(cli, model("dense"), requests, *flags, "--tp=4"), expected)


def test_a_token_has_the_same_bits_in_any_batch(cli, model):
    """Large steps are summed in two shots and small ones in one."""
    run = functools.partial(answers, cli, model("dense"), plain_requests(), "--tp=4", "--threads=1")
    assert run("--max-step-tokens=256") == run("--max-step-tokens=7", "--max-batch=1")


@pytest.mark.parametrize(
    "flags",
    [
        ("--quantize=w4a16", "--random-weights"),
        pytest.param(("--quantize=w4a16",), marks=pytest.mark.acceptance),
        pytest.param(("--quantize=w8a16", "--kv-dtype=int8"), marks=pytest.mark.acceptance),
        pytest.param(("--random-weights", "--attention-window=20"), marks=pytest.mark.acceptance),
    ],
    ids="".join,
)
def test_weights_made_while_loading_are_those_of_the_whole_model(flags, cli, model):
    run = functools.partial(answers, cli, model("dense"), plain_requests(), *CRAMPED, *flags)
    # An int8 cache turns a last bit into a whole step of a code.
    assert_same(run(*BOTH), run(), 1e-2 if "--kv-dtype=int8" in flags else 1e-4)


@pytest.mark.acceptance
@pytest.mark.parametrize(
    "name", ["compressed-w8a16-zeros", "awq-short-group", "awq-interleaved", "awq-experts", "gptq", "gptq-8-bits"]
)
def test_every_makers_groups_are_cut_correctly(name, cli, model):
    run = functools.partial(answers, cli, model(name), plain_requests(), *CRAMPED)
    assert_same(run(*TP2), run())


@pytest.mark.acceptance
@pytest.mark.parametrize("name", ["block-fp8", "compressed-int8", "compressed-fp8-static", "compressed-w4a8"])
def test_rounded_inputs_stay_as_near_to_the_plain_model(name, cli, model, tmp_path):
    """Each rank scales its own part of a token's inputs, so the codes differ from one process's."""
    from quantization_support import write_model
    from ranks_models import SIZES

    plain = write_model(tmp_path, **SIZES | {"intermediate_size": 256})
    requests = varied_requests()
    score = functools.partial(answers, cli, plain)
    one, two = (error_of(requests, answers(cli, model(name), requests, *CRAMPED, *split), score) for split in ((), TP2))
    assert two < 1.25 * one


@pytest.mark.acceptance
def test_every_family_can_be_divided(cli, tmp_path, subtests):
    from variants import VARIANTS, write_checkpoint

    for name, variant in VARIANTS.items():
        with subtests.test(name):
            folder = write_checkpoint(variant, tmp_path / name)
            num_heads = cli.json("info", folder, "--json")[0]["num_attention_heads"]
            tp = next((count for count in (2, 3) if num_heads % count == 0), 1)
            run = functools.partial(answers, cli, folder, plain_requests(), *CRAMPED, "--dtype=fp32")
            assert_same(run(f"--tp={tp}", "--pp=2"), run(), 2e-4)


@pytest.mark.parametrize("name", ["dense", "experts", INT4])
def test_two_ranks_on_one_gpu_are_as_exact_as_one(name, device, cli, model):
    if device == "cpu":
        pytest.skip("the CPU's ranks are held to the bits of one process")
    nccl = os.path.join(find_spec("nvidia.nccl").submodule_search_locations[0], "lib")  # PyTorch's
    environment = os.environ | {"LD_LIBRARY_PATH": f"{nccl}:{os.environ.get('LD_LIBRARY_PATH', '/usr/lib')}"}
    # Ranks take turns on the GPU, which makes every sum slow.
    requests = [request | {"max_tokens": min(request["max_tokens"], 6)} for request in varied_requests()]
    folder = model(name)
    score = functools.partial(answers, cli, folder)

    def run(split, method):
        gpu = copy.copy(cli)
        gpu.environment = environment | {"TESSERA_ALL_REDUCE": method}
        flags = ("--device=cuda", "--deterministic", "--draft=ngram", *split, *(["--devices=0,0"] if split else []))
        return answers(gpu, folder, requests, *CRAMPED[1:], *flags)

    with ThreadPoolExecutor(5) as pool:
        runs = pool.map(run, [(), PP2, TP2, TP2, TP2], ["", "", "nccl", "one-shot", "two-shot"])
    one, staged, through_nccl, *through_ipc = runs
    assert staged == one
    assert through_ipc == [through_nccl] * 2
    assert error_of(requests, through_nccl, score) < 1.5 * error_of(requests, one, score)
