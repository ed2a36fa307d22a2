"""Turns measured figures into the tables and the chart of docs/performance.md."""

import html
import re
from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from compare import GEMM_PEERS, STEP_MODES, Row
from published import WORKLOADS, Workload

Results = dict[str, list[Row]]  # by table

MODELS = {"llama-3.1-8b": "Llama 3.1 8B", "llama-3.2-1b": "Llama 3.2 1B"}
TYPES = {"bf16": "bf16", "fp8": "FP8"}


def ratios(rows: Iterable[Row]) -> list[float]:
    return [theirs / ours for _, theirs, ours in rows]


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    rule = "|" + "---|" * text_columns + "--:|" * (len(header) - text_columns)
    head, *body = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([head, rule, *body])


def figures(row: Row) -> list[str]:
    _, theirs, ours = row
    return [
        *(f"{value:,.0f}" if value >= 1000 else f"{value:#.4g}" for value in (theirs, ours)),
        f"{theirs / ours:.2f}",
    ]


def plain_table(title: str, baseline: str, rows: list[Row], ours: str = "Tessera") -> str:
    return markdown([title, baseline, ours, "Ratio"], ([row[0], *figures(row)] for row in rows))


def step_table(results: Results, shape: str) -> str:
    modes = [results[f"steps {shape} {mode}"] for mode in STEP_MODES]
    header = [cell for mode in STEP_MODES for cell in (f"Library, {TYPES[mode]}", "Tessera", "Ratio")]
    body = [[rows[0][0], *(cell for row in rows for cell in figures(row))] for rows in zip(*modes, strict=True)]
    means = [cell for rows in modes for cell in ("", "", f"{geometric_mean(ratios(rows)):.2f}")]
    return markdown([f"{MODELS[shape]}, ms", *header], [*body, ["Geometric mean", *means]])


def gemm_table(results: Results) -> str:
    body = [[f"cuBLAS {TYPES[mode]}, µs", *(figures(row)[0] for row in results[f"gemm {mode}"]), ""] for mode in TYPES]
    for mode, peer in GEMM_PEERS.items():
        each = ratios(results[f"gemm {mode}"])
        body.append([f"`{mode}`, against {TYPES[peer]}", *(f"{ratio:.2f}" for ratio in [*each, geometric_mean(each)])])
    return markdown(["The 8B model's four GEMMs", *(row[0] for row in results["gemm bf16"]), "Geometric mean"], body)


def published_figures(results: Results) -> list[tuple[Workload, float]]:
    ours = {name: figure for card in ("H100", "H200") for name, _, figure in results[f"published {card}"]}
    return [(each, ours[each.name]) for each in WORKLOADS]


def published_table(results: Results) -> str:
    header = ["Workload", "Card", "Published by", "Theirs", "Tessera", "Ratio"]
    return markdown(header, (each.cells(ours) for each, ours in published_figures(results)), text_columns=3)


def with_tables(page: str, results: Results) -> str:
    """Replaces the table that follows each `<!-- NAME -->`."""
    steps = [ratio for name, rows in results.items() if name.startswith("steps") for ratio in ratios(rows)]
    overall = [str(len(steps)), *(f"{value:.2f}" for value in (min(steps), geometric_mean(steps), max(steps)))]
    tables = {
        **{shape: step_table(results, shape) for shape in MODELS},
        "steps": markdown(["Rows", "Lowest ratio", "Geometric mean", "Highest"], [overall], text_columns=0),
        "published": published_table(results),
        "deterministic": plain_table(
            "128 tokens in and 128 out, ms", "Default", results["deterministic"], "Deterministic"
        ),
        "start": plain_table("Start to first token, s", "Reading and copying", results["start"]),
        "gemm": gemm_table(results),
        "attention": plain_table("Attention, µs", "cuDNN or flash", results["attention"]),
        "cache": plain_table("Decode attention, µs", "Reading the cache", results["cache"]),
    }
    for name, table in tables.items():
        page, count = re.subn(rf"(?<=<!-- {re.escape(name)} -->\n)(\|.*\n)*", table + "\n", page)
        if count != 1:
            raise SystemExit(f"error: the page must have one line <!-- {name} -->, but has {count}")
    return page


def chart_groups(results: Results) -> dict[str, list[tuple[str, list[float]]]]:
    beside = [
        (f"{model} {TYPES[mode]}, whole step, against cuBLAS and cuDNN", ratios(results[f"steps {shape} {mode}"]))
        for shape, model in MODELS.items()
        for mode in STEP_MODES
    ]
    beside += [(f"{name} GEMM, against cuBLAS", ratios(results[f"gemm {mode}"])) for mode, name in TYPES.items()]
    beside += [("Attention, against cuDNN or flash attention", ratios(results["attention"]))]
    quoted = [
        (f"{each.name}, {each.card}: {each.peer}", [each.ratio(ours)]) for each, ours in published_figures(results)
    ]
    return {
        "Run side by side on one H100: the geometric mean, and a dot for each workload": beside,
        "Against figures that others published; their systems were not run here": quoted,
    }


def chart(results: Results) -> str:
    """An SVG with a bar from 1 to each ratio."""
    groups = chart_groups(results)
    every = [ratio for bars in groups.values() for _, each in bars for ratio in each]
    low, high = min(*every, 1) - 0.05, max(every) + 0.05
    width, left, right, line = 900, 490, 840, 22

    def x(ratio: float) -> float:
        return round(left + (ratio - low) / (high - low) * (right - left), 1)

    def text(at: float, y: int, words: str, style: str = 'text-anchor="end"') -> str:
        return f'<text x="{at}" y="{y + 4}" {style}>{html.escape(words)}</text>'

    y = line
    parts = [text(12, y, "Tessera's speed over its peer's", 'font-size="16" font-weight="bold"')]
    for (title, bars), colour in zip(groups.items(), ("#2a6fb0", "#c9821f"), strict=True):
        y += line * 3 // 2
        parts.append(text(12, y, title, f'font-weight="bold" fill="{colour}"'))
        parts.append(f'<path d="M{x(1)} {y + line // 2}v{line * len(bars)}" stroke="#222"/>')
        for name, each in bars:
            y += line
            mean = geometric_mean(each)
            parts.append(f'<path d="M{x(1)} {y}H{x(mean)}" stroke="{colour}" stroke-width="14" opacity="0.7"/>')
            parts += [f'<circle cx="{x(ratio)}" cy="{y}" r="2"/>' for ratio in each if len(each) > 1]
            parts += [text(left - 6, y, name), text(width - 12, y, f"{mean:.2f}")]
    y += line
    parts += [text(x(tick / 2), y, f"{tick / 2:g}×", 'text-anchor="middle"') for tick in range(2, int(2 * high) + 1)]
    size = f'viewBox="0 0 {width} {y + line}" font-family="sans-serif" font-size="12" fill="#222"'
    head = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', '<rect width="100%" height="100%" fill="#fff"/>']
    return "\n".join([*head, *parts, "</svg>\n"])
