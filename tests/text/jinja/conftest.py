"""Runs the C++ template engine on cases that the tests also give to Jinja2 or transformers."""

import json
import subprocess

import pytest


@pytest.fixture(scope="session")
def render(build_dir):
    """Takes cases as template_driver.cpp describes them, and gives a {"text": ...} or an {"error": ...} for each."""

    def run(*cases):
        lines = "".join(json.dumps(case, default=str) + "\n" for case in cases)
        done = subprocess.run(
            [build_dir / "template_driver"], input=lines.encode(), stdout=subprocess.PIPE, check=True, timeout=300
        )
        results = [json.loads(line) for line in done.stdout.splitlines()]
        assert len(results) == len(cases)
        return results

    return run
