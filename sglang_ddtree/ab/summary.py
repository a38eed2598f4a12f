"""Figures, agreement and the verdict, from an A/B test's results."""

import shlex
from typing import NamedTuple

import numpy as np

from sglang_ddtree.ab.results import Arm, Results

# Sound servers in bf16 have stayed under 0.5, and faulty ones have reached 29.
_ROUNDING_MARGIN, _FP32_MARGIN, _TIMES_PLAIN = 1.0, 0.01, 3
_RESAMPLES = 2000


class Row(NamedTuple):
    """`ratio` is of `user_tok_s` to that of `baseline`, with its 95% interval from `low` to `high`."""

    arm: str
    concurrency: int
    user_tok_s: float
    total_tok_s: float
    first_token_ms: float
    token_p50_ms: float
    token_p99_ms: float
    tau: float
    baseline: str
    ratio: float
    low: float
    high: float


class Agreement(NamedTuple):
    arm: str
    sound: bool | None
    text: str


class Summary(NamedTuple):
    rows: list[Row]
    agreements: list[Agreement]
    verdict: str
    flags: str | None


def _requests(arm: Arm, concurrency: int) -> np.ndarray:
    """[repeats, prompts, 4]"""
    return np.array([run.requests for run in arm.runs if run.concurrency == concurrency])


def _speed(requests: np.ndarray) -> np.ndarray:
    """A user's tokens per second, the wait for the first included."""
    return requests[..., 0].sum((-1, -2)) / requests[..., 3].sum((-1, -2))


def interval(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """A bootstrap of the ratio of speeds: prompts are drawn for both alike, and each arm's repeats apart."""
    random, count = np.random.default_rng(0), ours.shape[1]
    ratios = []
    for prompts in random.integers(count, size=(_RESAMPLES, count)):
        drawn = [
            runs[random.integers(len(runs), size=len(runs))[:, None], prompts] for runs in (ours, theirs)
        ]
        ratios.append(_speed(drawn[0]) / _speed(drawn[1]))
    low, high = np.percentile(ratios, [2.5, 97.5])
    return float(low), float(high)


def _row(arm: Arm, baseline: Arm, concurrency: int) -> Row:
    own, base = _requests(arm, concurrency), _requests(baseline, concurrency)
    tokens, rounds, first, last = own.reshape(-1, 4).T
    per_token = 1e3 * (last - first) / np.maximum(tokens - 1, 1)
    seconds = sum(run.seconds for run in arm.runs if run.concurrency == concurrency)
    figures = (
        _speed(own), tokens.sum() / seconds, 1e3 * np.median(first), *np.percentile(per_token, [50, 99]),
        (tokens - 1).sum() / rounds.sum() if rounds.sum() else 1,  # a first token comes from prefill
    )  # fmt: skip
    low, high = (1.0, 1.0) if arm is baseline else interval(own, base)
    ratio = float(_speed(own) / _speed(base))
    return Row._make([arm.name, concurrency, *map(float, figures), baseline.name, ratio, low, high])


def _rows(results: Results) -> list[Row]:
    """The baseline at each concurrency is the fastest MTP, or without one the fastest arm but DDTREE."""
    rows = []
    for concurrency in sorted({run.concurrency for arm in results.arms for run in arm.runs}):
        arms = [arm for arm in results.arms if len(_requests(arm, concurrency))]
        baseline = max(
            arms, key=lambda a: (a.kind == "mtp", a.kind != "ddtree", _speed(_requests(a, concurrency)))
        )
        rows += [_row(arm, baseline, concurrency) for arm in arms]
    return rows


def _agreements(results: Results) -> list[Agreement]:
    checked = [arm for arm in results.arms if arm.margin is not None]
    reference = max(checked, key=lambda arm: (arm.kind == "plain", arm.kind != "ddtree"), default=None)
    # Coarse quantization widens every margin, which plain decoding then shows.
    allowed = max([0.0] + [_TIMES_PLAIN * (arm.margin or 0) for arm in checked if arm.kind == "plain"])
    found = []
    for arm in results.arms:
        if arm.margin is None or reference is None:
            found.append(Agreement(arm.name, None, f"Failed: {arm.error}" if arm.error else "Not finished."))
            continue
        same = sum(a == b for a, b in zip(arm.greedy_answers, reference.greedy_answers, strict=True))
        text = (
            ""
            if arm is reference
            else f"{same} of {len(arm.greedy_answers)} greedy answers equal {reference.name}'s. "
        )
        text += f"A token trails the best by at most {arm.margin:.2f}, which is "
        sound = arm.margin <= max(allowed, _FP32_MARGIN if arm.in_fp32 else _ROUNDING_MARGIN)
        found.append(Agreement(arm.name, sound, text + ("rounding." if sound else "a FAULT, not rounding.")))
    return found


def _verdict(rows: list[Row], ours: list[Agreement], has_mtp: bool) -> tuple[str, str | None]:
    """The verdict, and the arm to serve if it is ours."""
    if faulty := [found.arm for found in ours if found.sound is False]:
        return f"Do not switch: the output of {faulty[0]} is wrong. Please report this with its log.", None
    candidates = [
        [row for row in rows if row.arm == found.arm != row.baseline] for found in ours if found.sound
    ]
    if not any(candidates):
        return "No verdict: it takes a finished DDTREE arm and one other.", None
    own = max(filter(None, candidates), key=lambda own: np.log([row.ratio for row in own]).mean())
    figures = "; ".join(
        f"{row.ratio:.2f}x {row.baseline} at concurrency {row.concurrency} ({row.low:.2f} to {row.high:.2f})"
        for row in own
    )
    faster, slower = [row for row in own if row.low > 1], [row for row in own if row.high < 1]
    if not faster:
        advice = "Do not switch: DDTREE is " + ("slower" if slower else "not clearly faster")
    elif slower:
        advice = "Switch only if you mostly run at concurrency " + " or ".join(
            str(row.concurrency) for row in faster
        )
    else:
        advice = "Switch to DDTREE"
    note = "" if has_mtp else " MTP was not measured."
    for ours_at in own:
        rival = max(
            (row for row in rows if row.concurrency == ours_at.concurrency), key=lambda row: row.ratio
        )
        if rival.arm not in (ours_at.arm, rival.baseline):
            note += f" At concurrency {rival.concurrency}, {rival.arm} was the fastest ({rival.ratio:.2f}x)."
    return f"{advice}. It runs at {figures}.{note}", own[0].arm if faster else None


def summarize(results: Results) -> Summary:
    rows, agreements = _rows(results), _agreements(results)
    ours = [found for found, arm in zip(agreements, results.arms, strict=True) if arm.kind == "ddtree"]
    verdict, winner = _verdict(rows, ours, any(arm.kind == "mtp" and arm.runs for arm in results.arms))
    # Otherwise, the flags of the baseline at the lightest load.
    chosen = winner or (rows[0].baseline if rows and verdict.startswith("Do not") else None)
    flags = next((arm.flags for arm in results.arms if arm.name == chosen), None)
    return Summary(rows, agreements, verdict, shlex.join(flags) if flags else None)
