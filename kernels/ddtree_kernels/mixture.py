"""The likeliest paths when a child's score depends on its branch, grown best first; see `evidence`."""

import heapq
import math

import numpy as np
import torch
import triton
import triton.language as tl

from ddtree_kernels.evidence import (
    AT_ROOT,
    DRAFTER,
    FIRST_DRAFTED,
    FORKED,
    ITEMS,
    MOST_DRAFTED,
    NO_TOKEN,
    ON_TOP,
    OTHER,
    OTHER_ITEM,
    OTHER_TOKENS,
    PAST_BLOCK,
    REPEAT,
    SITUATIONS,
    SOURCES,
    Drafts,
    Evidence,
    Mixture,
    source_of,
)
from ddtree_kernels.ngrams import (
    FINGERPRINT,
    FIRST_GUESS,
    FIRST_TABLE,
    GUESS_BUCKETS,
    HISTORY,
    LOOKUPS,
    MULTIPLIERS,
    TABLE_SCALE,
    TOKENS,
    VALUE_SHIFT,
    VALUES,
    WAYS,
)
from ddtree_kernels.tree import Growth

_LOWEST_LOGPROB, _LEAST_REST = tl.constexpr(-30.0), tl.constexpr(1e-6)


@triton.jit
def _look_up(buckets_ptr, table_ptr, hashes, V: tl.constexpr, B: tl.constexpr, TABLE: tl.constexpr):
    """The n-gram items' tokens and values: a table's log-probability, or 1 for a bucket's latest."""
    items = tl.arange(0, ITEMS)
    sources, ways, at = items // WAYS, items % WAYS, hashes >> VALUE_SHIFT
    bucket = tl.where(sources < FIRST_GUESS, GUESS_BUCKETS + (at & (B - 1)), at & (GUESS_BUCKETS - 1))
    entries = tl.load(buckets_ptr + bucket * WAYS + ways, sources < FIRST_TABLE, 0)
    if table_ptr is not None:
        in_table = (sources >= FIRST_TABLE) & (sources < LOOKUPS)
        entries += tl.load(table_ptr + (at & (TABLE - 1)) * WAYS + ways, in_table, 0)
    tokens = (entries & (TOKENS - 1)).to(tl.int32)
    found = (entries > 0) & (((entries ^ hashes) & FINGERPRINT) == 0) & (tokens < V)
    stored = tl.where(found, entries >> VALUE_SHIFT, -1).to(tl.int32)
    by_source = tl.reshape(stored, (ITEMS // WAYS, WAYS))
    latest = tl.reshape((by_source == tl.max(by_source, 1)[:, None]).to(tl.float32), (ITEMS,))
    values = tl.where(sources < FIRST_TABLE, latest, (stored - (VALUES - 1)).to(tl.float32) / TABLE_SCALE)
    return tl.where(found, tokens, NO_TOKEN), tl.where(found, values, 0.0)


@triton.jit
def _floored(logprobs):
    return tl.where(logprobs > _LOWEST_LOGPROB, logprobs, _LOWEST_LOGPROB)


@triton.jit
def _grow_kernel(
    roots_ptr, root_stride, requests_ptr, candidates_ptr, logprobs_ptr, pairs_ptr,
    buckets_ptr, tails_ptr, multipliers_ptr, weights_ptr, sampled_ptr, table_ptr,
    items_ptr, values_ptr, chances_ptr, offers_ptr, histories_ptr, situations_ptr,
    tokens_ptr, parents_ptr, depths_ptr, limits_ptr,
    N: tl.constexpr, LEVELS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    B: tl.constexpr, TABLE: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    request, first = tl.load(requests_ptr + row).to(tl.int64), row * N
    items, back, nodes = tl.arange(0, ITEMS), tl.arange(0, HISTORY), tl.arange(0, BLOCK_N)
    sources, ranks = source_of(items), items - FIRST_DRAFTED
    drafted = (ranks >= 0) & (ranks < K)
    multipliers = tl.load(
        multipliers_ptr + sources[:, None] * HISTORY + back[None, :], (sources < LOOKUPS)[:, None], 0
    )
    buckets_ptr += request * (GUESS_BUCKETS + B) * WAYS
    weights_ptr += (tl.load(sampled_ptr + request) * SITUATIONS * SOURCES + sources) * 2
    longest = tl.load(limits_ptr + 1)

    best_offers = tl.full((BLOCK_N,), -1.0, tl.float32)
    history = tl.load(tails_ptr + request * HISTORY + back)
    token, chance = tl.load(roots_ptr + row * root_stride).to(tl.int32), tl.full((), 1.0, tl.float32)
    parent, depth = tl.full((), -1, tl.int32), tl.full((), 0, tl.int32)
    situation, rank = tl.full((), AT_ROOT, tl.int32), tl.full((), 0, tl.int32)
    for node in range(tl.load(limits_ptr)):
        if node > 0:
            chance, parent = tl.max(best_offers, 0, return_indices=True)
            at = (first + parent) * ITEMS + items
            offers, theirs = tl.load(offers_ptr + at), tl.load(items_ptr + at)
            older = tl.load(histories_ptr + (first + parent) * HISTORY + back - 1, back > 0, 0)
            depth = tl.load(depths_ptr + first + parent).to(tl.int32) + 1
            above = tl.load(situations_ptr + first + parent)
            taken = items == tl.argmax(offers, 0)
            token = tl.max(tl.where(taken, theirs, 0))
            rank = tl.max(tl.where(drafted & (theirs == token), ranks, -1))
            situation = tl.where(
                depth >= LEVELS, PAST_BLOCK, tl.where((above < FORKED) & (rank == 0), ON_TOP, FORKED)
            )
            history = tl.where(back == 0, token + 1, older)
            offers = tl.where(taken, -1.0, offers)
            tl.debug_barrier()  # warps that hold copies of the row must have read it
            tl.store(offers_ptr + at, offers, taken)
            best_offers = tl.where(nodes == parent, tl.max(offers), best_offers)

        tokens, values = _look_up(
            buckets_ptr, table_ptr, tl.sum(multipliers * history[None, :], 1), V, B, TABLE
        )
        level = (row * LEVELS + tl.minimum(depth, LEVELS - 1)) * K
        logprobs = _floored(tl.load(logprobs_ptr + level + ranks, drafted, 0.0))
        floor = _floored(tl.load(logprobs_ptr + level + K - 1))
        rest = tl.log(tl.maximum(1 - tl.sum(tl.where(drafted, tl.exp(logprobs), 0.0)), _LEAST_REST))
        if pairs_ptr is not None:
            paired = (ranks >= 0) & (ranks < tl.where((rank >= 0) & (depth < LEVELS), K, 0))
            logprobs = tl.where(
                paired, _floored(tl.load(pairs_ptr + (level + rank) * K + ranks, paired, 0.0)), logprobs
            )
        tokens = tl.where(drafted, tl.load(candidates_ptr + level + ranks, drafted, 0).to(tl.int32), tokens)
        tokens = tl.where(items == OTHER_ITEM, OTHER_TOKENS, tl.where(items == OTHER_ITEM + 1, token, tokens))
        values = tl.where(drafted, logprobs - floor, tl.where(items == OTHER_ITEM, rest - floor, values))

        own_weights_ptr = weights_ptr + situation * SOURCES * 2
        terms = tl.load(own_weights_ptr) + tl.load(own_weights_ptr + 1) * values
        same = tokens[:, None] == tokens[None, :]
        logits = tl.where(tokens != NO_TOKEN, tl.sum(tl.where(same, terms[None, :], 0.0), 1), float("-inf"))
        leading = tl.min(tl.where(same, items[None, :], ITEMS), 1) == items
        chances = tl.exp(logits - tl.max(logits))
        chances /= tl.sum(tl.where(leading, chances, 0.0))
        offers = tl.where(leading & (tokens >= 0) & (depth + 1 < longest), chance * chances, -1.0)
        best_offers = tl.where(nodes == node, tl.max(offers), best_offers)

        own = first + node
        tl.store(items_ptr + own * ITEMS + items, tokens)
        tl.store(values_ptr + own * ITEMS + items, values)
        tl.store(chances_ptr + own * ITEMS + items, chances)
        tl.store(offers_ptr + own * ITEMS + items, offers)
        tl.store(histories_ptr + own * HISTORY + back, history)
        tl.store(situations_ptr + own, situation)
        tl.store(tokens_ptr + own, token)
        tl.store(parents_ptr + own, parent)
        tl.store(depths_ptr + own, depth)
        tl.debug_barrier()


def grow(drafts: Drafts, mixture: Mixture, limits: torch.Tensor, evidence: Evidence, out: Growth) -> None:
    """Fill `out` and `evidence` with the best nodes, which the candidates must be enough to form.

    limits, int32 [2], are how many nodes, and the most on a path. A graph reads them at each replay.
    """
    bs, levels, k = drafts.candidates.shape
    nodes, table = out.tokens.shape[1], mixture.table
    assert k <= MOST_DRAFTED and evidence.situations.shape[1] == nodes
    assert all(field is None or field.is_contiguous() for field in (*drafts[1:], *out))
    _grow_kernel[(bs,)](
        drafts.roots, drafts.roots.stride(0), *drafts[1:], *mixture.texts, mixture.weights, mixture.sampled,
        table, *evidence, *out, limits, nodes, levels, k, mixture.vocab,
        mixture.texts.own_buckets, 0 if table is None else len(table), triton.next_power_of_2(nodes),
        num_stages=1,  # a step reads what the last one stored
    )  # fmt: skip


class _Scorer:
    """The twin's view of one request. It works on lists, as a node has only a few real items."""

    def __init__(self, drafts: Drafts, mixture: Mixture, row: int) -> None:
        request, lowest = int(drafts.requests[row]), _LOWEST_LOGPROB.value
        logprobs = np.fmax(drafts.logprobs.numpy()[row], lowest)
        floors = logprobs[:, -1:]
        rests = np.log(np.maximum(1 - np.exp(logprobs).sum(1, keepdims=True), _LEAST_REST.value))
        self.candidates, self.vocab = drafts.candidates[row].tolist(), mixture.vocab
        self.values, self.rests = (logprobs - floors).tolist(), (rests - floors)[:, 0].tolist()
        self.pairs = (
            None if drafts.pairs is None else np.fmax(drafts.pairs.numpy()[row], lowest) - floors[:, None]
        )
        self.weights = mixture.weights.numpy()[int(mixture.sampled[request])].tolist()
        self.tail = mixture.texts.tails[request].tolist()
        guesses, own = np.split(mixture.texts.buckets.numpy()[request], [GUESS_BUCKETS.value])
        self.tables = [own] * FIRST_GUESS.value + [guesses] * (FIRST_TABLE.value - FIRST_GUESS.value)
        if mixture.table is not None:
            self.tables += [mixture.table.numpy()] * (LOOKUPS.value - FIRST_TABLE.value)

    def look_up(self, history: list[int]) -> list[tuple[int, int, int, float]]:
        """Each n-gram item as (item, source, token, value)."""
        shift, fingerprint, ways, low = VALUE_SHIFT.value, FINGERPRINT.value, WAYS.value, TOKENS.value - 1
        items = []
        for source, (table, code) in enumerate(
            zip(self.tables, (MULTIPLIERS @ history).tolist(), strict=False)
        ):
            found = [
                (entry >> shift, way, entry & low)
                for way, entry in enumerate(table[(code >> shift) % len(table)].tolist(), source * ways)
                if entry and not (entry ^ code) & fingerprint and entry & low < self.vocab
            ]
            for stored, item, token in found:
                if source < FIRST_TABLE.value:
                    items.append((item, source, token, float(stored == max(found)[0])))
                else:
                    items.append((item, source, token, (stored - VALUES.value + 1) / TABLE_SCALE.value))
        return items

    def children(
        self, token: int, history: list[int], depth: int, situation: int, rank: int
    ) -> tuple[list, dict]:
        """A node's items, and the chance of each token that they name."""
        level = min(depth, len(self.values) - 1)
        values, first, drafter = self.values[level], FIRST_DRAFTED.value, DRAFTER.value
        if self.pairs is not None and rank >= 0 and depth == level:
            values = self.pairs[level, rank].tolist()
        items = self.look_up(history)
        items.append((OTHER_ITEM.value, OTHER.value, OTHER_TOKENS.value, self.rests[level]))
        items.append((OTHER_ITEM.value + 1, REPEAT.value, token, 0.0))
        items += [(first + i, drafter, word, values[i]) for i, word in enumerate(self.candidates[level])]
        weights, logits = self.weights[situation], dict[int, float]()
        for _, source, word, value in items:
            bias, slope = weights[source]
            logits[word] = logits.get(word, 0.0) + bias + slope * value
        top = max(logits.values())
        masses = [math.exp(logit - top) for logit in logits.values()]
        scale = 1 / sum(masses)
        return items, {word: mass * scale for word, mass in zip(logits, masses, strict=True)}


def grow_torch(
    drafts: Drafts, mixture: Mixture, limits: torch.Tensor, evidence: Evidence, out: Growth
) -> None:
    """`evidence.offers` is the kernel's scratch, and is left alone."""
    width, longest = limits.tolist()
    for row, root in enumerate(drafts.roots.tolist()):
        scorer = _Scorer(drafts, mixture, row)
        nodes, seen = [(root, -1, 0, AT_ROOT.value, scorer.tail)], []
        offers: list[tuple[float, int, list]] = []
        chance, rank = 1.0, 0
        for node in range(width):
            if node:
                _, parent, queue = heapq.heappop(offers)
                chance, token = queue.pop()
                if queue:
                    heapq.heappush(offers, (-queue[-1][0], parent, queue))
                _, _, level, above, history = nodes[parent]
                choices = scorer.candidates[min(level, len(scorer.candidates) - 1)]
                rank = choices.index(token) if token in choices else -1
                situation = ON_TOP if above < FORKED.value and rank == 0 else FORKED
                situation = PAST_BLOCK if level + 1 >= len(scorer.candidates) else situation
                nodes.append((token, parent, level + 1, situation.value, [token + 1, *history[:-1]]))
            token, _, depth, situation, history = nodes[node]
            items, chances = scorer.children(token, history, depth, situation, rank)
            seen.append((items, chances))
            if depth + 1 < longest:
                queue = sorted([(chance * own, word) for word, own in chances.items() if word >= 0])
                heapq.heappush(offers, (-queue[-1][0], node, queue))

        kept = *out, evidence.situations, evidence.histories
        for buffer, column in zip(kept, zip(*nodes, strict=True), strict=True):
            buffer.numpy()[row, :width] = column
        flat = [
            (node * ITEMS.value + item, word, value, chances[word])
            for node, (items, chances) in enumerate(seen)
            for item, _, word, value in items
        ]
        at, *columns = map(np.array, zip(*flat, strict=True))
        for buffer, blank, column in zip(evidence, (NO_TOKEN.value, 0, 0), columns, strict=False):
            cells = buffer.numpy()[row, :width].reshape(-1)
            cells[:] = blank
            cells[at] = column
