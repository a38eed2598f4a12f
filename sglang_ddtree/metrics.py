"""DDTREE's series on SGLang's /metrics."""

from collections.abc import Mapping
from typing import Any

from sglang_ddtree.ledger import Counts

_MEMORY = 0.99  # of the gauges, for each round


class Metrics:
    def __init__(self, labels: Mapping[str, Any]) -> None:
        # It shares values between processes only if imported after SGLang has set it up to.
        from prometheus_client import Counter, Gauge

        def counter(name: str, meaning: str, *more: str) -> Any:
            return Counter(f"sglang:ddtree_{name}_total", meaning, [*labels, *more])

        def gauge(name: str, meaning: str) -> Any:
            series = Gauge(f"sglang:ddtree_{name}", meaning, list(labels), multiprocess_mode="mostrecent")
            return series.labels(**labels)

        self.labels = labels
        self.rounds = counter("rounds", "Trees verified, by their drafted nodes.", "budget")
        self.accepted = counter("accepted", "Paths that reached a depth; 0 is the root.", "depth")
        self.off_top = counter("off_top_tokens", "Tokens won off a tree's top path.").labels(**labels)
        self.tau = gauge("tau", "Tokens emitted in a round, recently.")
        self.off_top_share = gauge("off_top_share", "The share of recent tokens won off the top path.")
        self.budget = gauge("budget", "Drafted nodes in the last tree.")
        self.recent = [0.0] * 3

    def observe(self, counts: Counts) -> None:
        for budget in counts.by_width.nonzero()[0].tolist():
            self.rounds.labels(**self.labels, budget=budget).inc(int(counts.by_width[budget]))
            self.budget.set(budget)
        for depth in counts.by_depth.nonzero()[0].tolist():
            self.accepted.labels(**self.labels, depth=depth).inc(int(counts.by_depth[depth]))
        self.off_top.inc(counts.off_top)
        new = counts.rounds, counts.tokens, counts.off_top
        rounds, tokens, off_top = self.recent = [
            _MEMORY * a + b for a, b in zip(self.recent, new, strict=True)
        ]
        self.tau.set(tokens / rounds)
        self.off_top_share.set(off_top / tokens)
