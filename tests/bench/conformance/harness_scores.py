"""Score small local tasks with lm-eval, through a running server and through transformers.

Needs `lm-eval[api]`. Exits with 1 unless the two agree.

    python tests/bench/conformance/harness_scores.py http://127.0.0.1:8000 MODEL
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import lm_eval.tasks

CAPITALS = {
    "Australia": "Canberra",
    "Brazil": "Brasília",
    "Canada": "Ottawa",
    "Egypt": "Cairo",
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Moldova": "Chișinău",
    "Nigeria": "Abuja",
    "Peru": "Lima",
    "Switzerland": "Bern",
    "Turkey": "Ankara",
}
QUESTION = "The capital of {{country}} is"
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": QUESTION,
        "doc_to_choice": "cities",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "score": {
        "output_type": "loglikelihood",
        "doc_to_text": QUESTION,
        "doc_to_target": " {{city}}",
        "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": QUESTION,
        "doc_to_target": " {{city}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "do_sample": False, "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder):
    cities = list(CAPITALS.values())
    with (folder / "capitals.jsonl").open("w") as file:
        for at, (country, city) in enumerate(CAPITALS.items()):
            options = sorted(cities[at - back] for back in range(4))
            row = {"country": country, "city": city, "cities": options}
            print(json.dumps(row | {"answer": options.index(city)}), file=file)
    data = {"data_files": {"test": file.name}, "cache_dir": str(folder)}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    return [{"task": name, **common, **task} for name, task in TASKS.items()]


def evaluate(backend, arguments, folder):
    tasks = lm_eval.tasks.TaskManager(include_defaults=False)
    report = lm_eval.simple_evaluate(
        backend, arguments, write_tasks(folder), batch_size=8, bootstrap_iters=0, task_manager=tasks
    )
    return {
        f"{task}: {metric.removesuffix(',none')}": value
        for task, results in report["results"].items()
        for metric, value in results.items()
        if metric.endswith(",none") and "stderr" not in metric
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    options = parser.parse_args()
    remote = {"model": options.model, "base_url": f"{options.url}/v1/completions"}
    local = {"pretrained": options.model, "dtype": "float32", "device": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        ours = evaluate("local-completions", remote, Path(folder))
        theirs = evaluate("hf", local, Path(folder))
    print("| Metric | local-completions | hf |\n|---|---|---|")
    for metric, expected in theirs.items():
        print(f"| {metric} | {ours[metric]:.4f} | {expected:.4f} |")
    sys.exit(any(abs(ours[metric] - value) > 0.01 * value for metric, value in theirs.items()))


if __name__ == "__main__":
    main()
