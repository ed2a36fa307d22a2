"""Fixtures for the tests of quantization."""

import functools

import pytest
import torch
from quantization_support import Tessera, write_model


@pytest.fixture(scope="session")
def program(tessera):
    return Tessera(tessera)


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """plain(family, dtype, outliers) is the folder of such a model, which must not be changed."""
    return functools.cache(
        lambda *arguments, **options: write_model(tmp_path_factory.mktemp("plain"), *arguments, **options)
    )


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """Four windows of 128 tokens."""
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_bytes(bytes(torch.randint(32, 127, (512,), generator=torch.Generator().manual_seed(2)).tolist()))
    return path
