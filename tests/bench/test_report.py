"""The performance page and its chart show the figures that are kept."""

import importlib
import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RESULTS = json.loads((ROOT / "bench/results.json").read_text())
PAGE = (ROOT / "docs/performance.md").read_text()


@pytest.fixture
def pages(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("report_pages")


def test_page_and_chart_are_current(pages):
    assert pages.with_tables(PAGE, RESULTS) == PAGE
    assert pages.chart(RESULTS) == (ROOT / "docs/performance.svg").read_text()


def test_a_new_figure_replaces_its_row_alone(pages):
    changed = pages.with_tables(PAGE, RESULTS | {"start": [("A model", 3.0, 4.0)]})
    assert set(changed.splitlines()) - set(PAGE.splitlines()) == {"| A model | 3.000 | 4.000 | 0.75 |"}
    assert len(changed.splitlines()) == len(PAGE.splitlines())


def test_a_missing_marker_is_named(pages):
    with pytest.raises(SystemExit, match="<!-- gemm -->"):
        pages.with_tables(PAGE.replace("<!-- gemm -->", ""), RESULTS)
