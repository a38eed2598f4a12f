"""DDTREE's own settings.

SGLang's argument record takes no new fields, so each flag is carried by an environment
variable, which the scheduler processes inherit and `sglang.Engine` users set themselves.
"""

import os
from typing import NamedTuple

from sglang_ddtree.errors import RefusedError

ALGORITHM = "DDTREE"
MAX_BUDGET = 511
MAX_BLOCK = 64
CUDA_BACKENDS = ("flashinfer", "fa3", "triton")


class Setting(NamedTuple):
    """The first of `values` is the default. One in capitals stands for a value of the user's."""

    name: str
    values: tuple[str, ...]
    meaning: str

    @property
    def flag(self) -> str:
        return f"--speculative-ddtree-{self.name}"

    @property
    def variable(self) -> str:
        return "SGLANG_DDTREE_" + self.name.upper().replace("-", "_")

    @property
    def text(self) -> str:
        return os.environ.get(self.variable, "").strip() or self.values[0]

    def refusal(self, allowed: str) -> RefusedError:
        return RefusedError(
            f"the {self.name} is {self.text!r}", f"Set {self.flag} or {self.variable} to {allowed}"
        )

    def choice(self) -> str:
        if self.text.lower() not in self.values:
            raise self.refusal(" or ".join(self.values))
        return self.text.lower()


BUDGET = Setting("budget", ("auto", "N"), f"drafted nodes in each tree, 1 to {MAX_BUDGET}")
SCORER = Setting("scorer", ("mixed", "marginal"), "what ranks a tree's nodes; marginal is the paper's")
TABLE = Setting("table", ("none", "FILE"), "an n-gram table from `sglang-ddtree table`")
SELF_CHECK = Setting("self-check", ("on", "off"), "compare a tree with plain decoding at start")
SETTINGS = BUDGET, SCORER, TABLE, SELF_CHECK


def read_budget() -> int | None:
    """The number of drafted nodes in a tree, without the root; None if it follows the load."""
    if (text := BUDGET.text.lower()) == "auto":
        return None
    if text.isdecimal() and 1 <= int(text) <= MAX_BUDGET:
        return int(text)
    raise BUDGET.refusal(f"auto, or to a number from 1 to {MAX_BUDGET}")


def read_table() -> str | None:
    if TABLE.text == "none":
        return None
    if SCORER.choice() == "marginal":
        raise RefusedError("the marginal scorer reads no table", f"Remove {TABLE.flag} or {SCORER.flag}")
    return TABLE.text


def check_all() -> None:
    read_budget()
    read_table()
    SCORER.choice()
    SELF_CHECK.choice()
