"""DDTREE's own settings.

SGLang's argument record takes no new fields, so each flag is carried by an environment
variable, which the scheduler processes inherit and `sglang.Engine` users set themselves.
"""

import os

ALGORITHM = "DDTREE"
BUDGET_FLAG = "--speculative-ddtree-budget"
BUDGET_VARIABLE = "SGLANG_DDTREE_BUDGET"
SELF_CHECK_FLAG = "--speculative-ddtree-self-check"
SELF_CHECK_VARIABLE = "SGLANG_DDTREE_SELF_CHECK"
MAX_BUDGET = 511
# A CPU pays for every row; a GPU that serves a few requests is bound by reading the weights.
_AUTO_BUDGETS = {"cpu": 15, "cuda": 31}
MAX_BLOCK = 64


class RefusedError(ValueError):
    """DDTREE cannot serve this configuration exactly."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)

    def __str__(self) -> str:
        return "{} cannot start: {}. {}.".format(ALGORITHM, *self.args)


def read_budget(device: str) -> int:
    """The number of drafted nodes in a tree; the root is not counted."""
    text = os.environ.get(BUDGET_VARIABLE, "").strip().lower()
    if text in ("", "auto"):
        return _AUTO_BUDGETS[device]
    if text.isdecimal() and 1 <= int(text) <= MAX_BUDGET:
        return int(text)
    raise RefusedError(
        f"the budget is {text!r}",
        f"Set {BUDGET_FLAG} or {BUDGET_VARIABLE} to auto, or to a number from 1 to {MAX_BUDGET}",
    )


def read_self_check() -> bool:
    text = os.environ.get(SELF_CHECK_VARIABLE, "").strip().lower()
    if text not in ("", "on", "off"):
        raise RefusedError(
            f"the self-check is set to {text!r}",
            f"Set {SELF_CHECK_FLAG} or {SELF_CHECK_VARIABLE} to on or off",
        )
    return text != "off"
