"""An A/B test's outcome, for the terminal, for programs and for a browser."""

import dataclasses
import json
from pathlib import Path

from rich.table import Column, Table

from sglang_ddtree import pages
from sglang_ddtree.ab.results import Results
from sglang_ddtree.ab.summary import Row, Summary
from sglang_ddtree.terminal import show

HEADINGS = (
    "Arm",
    "Users",
    "tok/s each",
    "tok/s in all",
    "First ms",
    "ms/tok p50",
    "ms/tok p99",
    "tau",
    "Ratio (95%)",
)


def cells(row: Row) -> list[str]:
    ratio = "baseline" if row.arm == row.baseline else f"{row.ratio:.2f} ({row.low:.2f}-{row.high:.2f})"
    return [row.arm, str(row.concurrency), *(f"{figure:.1f}" for figure in row[2:7]), f"{row.tau:.2f}", ratio]


def print_summary(summary: Summary) -> None:
    table = Table(
        HEADINGS[0],
        *(Column(text, justify="right") for text in HEADINGS[1:-1]),
        Column(HEADINGS[-1], no_wrap=True),
        box=None,
    )
    for row in summary.rows:
        table.add_row(*cells(row))
    show(table)
    show("\n".join(f"{found.arm}: {found.text}" for found in summary.agreements))
    show(summary.verdict + (f"\nServer flags: {summary.flags}" if summary.flags else ""))


def save(folder: Path, results: Results, summary: Summary) -> None:
    figures = summary._asdict() | {
        "rows": [row._asdict() for row in summary.rows],
        "agreements": [found._asdict() for found in summary.agreements],
    }
    page = pages.render("ab.html", results=results, summary=summary, headings=HEADINGS, cells=cells)
    content = json.dumps(dataclasses.asdict(results) | {"summary": figures}) + "\n"
    for name, text in (("results.json", content), ("report.html", page)):
        (draft := folder / f".{name}").write_text(text, encoding="utf-8")
        draft.replace(folder / name)
