"""DDTREE's own settings.

SGLang's argument record takes no new fields, so each flag is carried by an environment
variable, which the scheduler processes inherit and `sglang.Engine` users set themselves.
"""

import os

ALGORITHM = "DDTREE"
BUDGET_FLAG = "--speculative-ddtree-budget"
BUDGET_VARIABLE = "SGLANG_DDTREE_BUDGET"
MAX_BUDGET = 511
AUTO_BUDGET = 31
MAX_BLOCK = 64


class RefusedError(ValueError):
    """DDTREE cannot serve this configuration exactly."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)

    def __str__(self) -> str:
        return "{} cannot start: {}. {}.".format(ALGORITHM, *self.args)


def read_budget() -> int:
    """The number of drafted nodes in a tree; the root is not counted."""
    text = os.environ.get(BUDGET_VARIABLE, "").strip().lower()
    if text in ("", "auto"):
        return AUTO_BUDGET
    if text.isdecimal() and 1 <= int(text) <= MAX_BUDGET:
        return int(text)
    raise RefusedError(
        f"the budget is {text!r}",
        f"Set {BUDGET_FLAG} or {BUDGET_VARIABLE} to auto, or to a number from 1 to {MAX_BUDGET}",
    )
