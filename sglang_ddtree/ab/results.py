"""What an A/B test measured, as it is stored."""

import dataclasses
from typing import Any

FORMAT = 1


@dataclasses.dataclass
class Run:
    """Every arm has the same prompts in the same order. A request is (tokens, rounds, first_s, last_s)."""

    concurrency: int
    seconds: float
    requests: list[tuple[int, int, float, float]]


@dataclasses.dataclass
class Arm:
    """`margin`: the most by which a greedy token's log-probability trails the best one in a prefill."""

    name: str
    flags: list[str] | None = None
    url: str | None = None
    error: str | None = None
    runs: list[Run] = dataclasses.field(default_factory=list)
    greedy_answers: list[list[int]] = dataclasses.field(default_factory=list)
    margin: float | None = None
    in_fp32: bool = False

    @property
    def kind(self) -> str:
        return self.name.lower().partition("-")[0]


@dataclasses.dataclass
class Results:
    settings: dict[str, Any]
    arms: list[Arm]
    format: int = FORMAT
