"""Tokens per round of each scorer on recorded drafts, through the code that serves on a CPU.

Each workload starts from the default weights. A recording does not hold the target's guesses at
rejected nodes, so the mixed scorer does better in a server than here.
"""

import argparse
from pathlib import Path

import torch

from bench.record import RESULTS, Record
from bench.replay.record import Recording, load
from bench.replay.strong import chain_tau, strengthen
from ddtree_kernels.accept import follow_torch
from ddtree_kernels.evidence import Drafts
from ddtree_kernels.tree import Growth, Tree, link_torch
from sglang_ddtree import table
from sglang_ddtree.demo_model import download_target
from sglang_ddtree.prompts import load_tokenizer
from sglang_ddtree.scorers import Marginal, Mixed, Sizes

_VOCAB, _CONTEXT = 49152, 8192


def replay(scorer: Marginal, texts: list[Recording]) -> float:
    nodes, request = scorer.sizes.nodes, torch.zeros(1, dtype=torch.int64)
    limits = torch.tensor([nodes, scorer.longest_path(nodes)])
    growth, tree = Growth.empty(1, nodes, "cpu"), Tree.empty(1, nodes, int(limits[1]), "cpu")
    tokens = rounds = 0
    for text in texts:
        scorer.admit(0, torch.tensor([*text.prompt, text.answer[0]]), sampled=False)
        answer, at = torch.tensor(text.answer + [-1] * nodes), 0
        while at < len(text.candidates):
            drafted = (x[at : at + 1, :, : scorer.k] for x in (text.candidates, text.logprobs))
            scorer.grow(Drafts(answer[at : at + 1], request, *drafted), limits, growth)
            link_torch(growth, tree)
            # A node on the true path is followed by the true token of its depth.
            path = follow_torch(tree, answer[at + 1 + tree.depths])
            at = min(at + int(path.lens), len(text.candidates))
            unknown = path._replace(guesses=torch.full_like(path.guesses, -1))
            if at < len(text.candidates):
                scorer.learn(request, unknown, request + len(text.prompt) + at)
            rounds += 1
        tokens += at
    return tokens / rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, nargs="+", help="files that `record` wrote")
    parser.add_argument("--budget", type=int, nargs="+", default=[31])
    parser.add_argument("--table", type=Path, help="an n-gram table, to score with as well")
    parser.add_argument("--out", type=Path, default=RESULTS / "replay.json")
    options = parser.parse_args()
    entries = table.read(options.table, load_tokenizer(download_target())) if options.table else None
    record = Record(options.out)
    for path in options.recordings:
        recorded = load(path)
        for drafter, texts in (("recorded", recorded), ("synthetic strong", strengthen(recorded))):
            for budget in options.budget:
                sizes = Sizes(1, 1, budget + 1, texts[0].candidates.shape[1] + 1, _VOCAB, _CONTEXT, "cpu")
                scorers = {"marginal": Marginal(sizes), "mixed": Mixed(sizes)}
                scorers |= {"mixed with table": Mixed(sizes, entries)} if options.table else {}
                taus = {"chain": chain_tau(texts)} | {name: replay(s, texts) for name, s in scorers.items()}
                rounded = {name: round(tau, 3) for name, tau in taus.items()}
                record.add(workload=path.stem, drafter=drafter, budget=budget, **rounded)


if __name__ == "__main__":
    main()
