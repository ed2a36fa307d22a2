"""Two public tools, unchanged, as clients: lm-evaluation-harness and guidellm."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from server_support import Server

pytestmark = [pytest.mark.acceptance, pytest.mark.hub]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a cat"]),
    ("Water freezes at zero", ["degrees", "apples", "miles"]),
    ("The colour of grass is", ["green", "loud", "seven"]),
    ("The tallest tree in my garden is a", ["quince", "tree", "large oak"]),
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0, "metric": "acc"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 4, "do_sample": False},
        "metric": "exact_match",
    },
}


def run_tool(name, *arguments):
    result = subprocess.run([Path(sys.executable).with_name(name), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def evaluate(folder, kind, settings, *flags):
    """Each task's score, and the model's answers."""
    out = folder / kind
    tasks = ["--include_path", folder, "--tasks", ",".join(TASKS), *flags]
    run_tool("lm_eval", "--model", kind, "--model_args", settings, *tasks, "--log_samples", "--output_path", out)
    [results] = [json.loads(path.read_text())["results"] for path in out.rglob("results_*.json")]
    scores = {name: results[name][task["metric"] + ",none"] for name, task in TASKS.items()}
    lines = {name: next(out.rglob(f"samples_{name}_*.jsonl")).read_text().splitlines() for name in TASKS}
    return scores, {name: [json.loads(line)["filtered_resps"] for line in lines[name]] for name in TASKS}


def test_lm_evaluation_harness_scores_as_it_does_through_transformers(tessera, tmp_path):
    """Both run in fp32."""
    data = tmp_path / "questions.jsonl"
    data.write_text("".join(json.dumps({"text": text, "choices": choices}) + "\n" for text, choices in QUESTIONS))
    for name, task in TASKS.items():
        settings = {key: value for key, value in task.items() if key != "metric"}
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
        rest = {"task": name, "doc_to_text": "{{text}}", "metric_list": [{"metric": task["metric"]}]}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(settings | source | rest))

    command = [tessera, "serve", MODEL, "--port=0", "--device=cpu", "--kv-tokens=2048", "--dtype=fp32"]
    with Server(command, os.environ, tmp_path / "log") as server:
        settings = f"model={MODEL},base_url={server.ready().url}/v1/completions"
        ours, our_answers = evaluate(tmp_path, "local-completions", settings)
    theirs, their_answers = evaluate(tmp_path, "hf", f"pretrained={MODEL},dtype=float32", "--device=cpu")
    assert ours == theirs
    assert 0 < ours["choose"] < 1
    assert our_answers["write"] == their_answers["write"]

    def log_likelihoods(answers):
        return [float(choice[0]) for question in answers["choose"] for choice in question]

    assert log_likelihoods(our_answers) == pytest.approx(log_likelihoods(their_answers), abs=1e-3)


def test_guidellm_runs_unchanged(smol, tmp_path):
    report = tmp_path / "report.json"
    options = {
        "backend": f"kind=openai_http,target={smol.url}",
        "profile": "kind=concurrent,streams=2",
        "constraint": "kind=max_requests,count=6",
        "data": "kind=synthetic_text,prompt_tokens=16,output_tokens=8",
        "output": f"kind=json,path={report}",
    }
    run_tool("guidellm", "run", *(f"--{name}={value}" for name, value in options.items()))
    [benchmark] = json.loads(report.read_text())["benchmarks"]
    assert benchmark["metrics"]["request_totals"] == {"successful": 6, "errored": 0, "incomplete": 0, "total": 6}
    assert benchmark["metrics"]["output_token_count"]["successful"]["mean"] == 8
