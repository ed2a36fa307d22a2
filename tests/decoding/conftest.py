"""Tiny seeded models on each device, and for `make acceptance` two published ones on the CPU."""

import pytest

PUBLISHED = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
SLOW = [pytest.mark.hub, pytest.mark.acceptance]


@pytest.fixture(scope="session", params=["gpt2", "llama", *(pytest.param(name, marks=SLOW) for name in PUBLISHED)])
def subject(request, tessera, device, tmp_path_factory):
    from decoding_support import published_subject, tiny_subject  # slow to import

    if request.param not in PUBLISHED:
        return tiny_subject(tessera, request.param, device, tmp_path_factory.mktemp(request.param))
    if device != "cpu":
        pytest.skip("published models are compared in fp32, on the CPU")
    return published_subject(tessera, request.param)
