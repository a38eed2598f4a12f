"""Public prompt sets, from a folder that holds them as they are published.

gsm8k/{train,test}.jsonl (openai/grade-school-math), humaneval/HumanEval.jsonl.gz (openai/human-eval),
mt_bench/question.jsonl (lm-sys/FastChat) and mbpp/mbpp.jsonl (Google Research).
"""

import gzip
import json
from pathlib import Path


def read_rows(path: Path) -> list[dict]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def questions(folder: Path) -> dict[str, list[str]]:
    """The sets that we report on, and never tune or train on."""
    code = "Complete this Python function:\n```python\n{}```"
    tasks = read_rows(folder / "humaneval/HumanEval.jsonl.gz")
    return {
        "gsm8k": [row["question"] for row in read_rows(folder / "gsm8k/test.jsonl")[:32]],
        "humaneval": [code.format(row["prompt"]) for row in tasks[:32]],
        "mt_bench": [row["turns"][0] for row in read_rows(folder / "mt_bench/question.jsonl")[::3]],
    }


def file_edits(folder: Path) -> list[str]:
    """Requests to return a file with a small change. The files are HumanEval's later solutions."""
    tasks = read_rows(folder / "humaneval/HumanEval.jsonl.gz")[32:]
    short = [task for task in tasks if 500 < len(task["prompt"] + task["canonical_solution"]) < 750]
    ask = (
        "```python\n{prompt}{canonical_solution}```\nRename {entry_point} to solve, and show the whole file."
    )
    return [ask.format(**task) for task in short[:16]]
