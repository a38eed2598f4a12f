"""What stock DFLASH, NGRAM and NEXTN need in place of their GPU kernels.

Their drafts become our `Tree`, so they share DDTREE's twins for verifying and accepting.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookType

from ddtree_kernels.accept import Accepted
from ddtree_kernels.tree import Tree
from ddtree_patches.hooks import Hooks
from sglang_ddtree.sampling import as_block, choose_path


def tree_of(verify_input: Any, bs: int) -> Tree:
    """A verify pass's trees, without tokens. Only NGRAM's branch."""
    nodes = verify_input.draft_token_num
    if verify_input.spec_input_type.name != "NGRAM_VERIFY":
        return Tree.chains(bs, nodes, "cpu")
    parents = [[-1] * nodes for _ in range(bs)]
    links = verify_input.retrieve_next_token.tolist(), verify_input.retrieve_next_sibling.tolist()
    for own, first_child, next_sibling in zip(parents, *links, strict=True):
        for node, child in enumerate(first_child):
            while child >= 0:
                own[child], child = node, next_sibling[child]
    return Tree.from_parents(torch.tensor(parents), nodes)


def window_slots(
    req_pool_indices: torch.Tensor,
    req_to_token: torch.Tensor,
    start_offset: torch.Tensor,
    draft_token_num: int,
    **_: Any,
) -> torch.Tensor:
    positions = start_offset[:, None] + torch.arange(draft_token_num)
    return req_to_token[req_pool_indices[:, None], positions].flatten().long()


def _draft_slots(
    requests: torch.Tensor,
    table: torch.Tensor,
    lens: torch.Tensor,
    out: torch.Tensor,
    topk: int,
    width: int,
    **_: Any,
) -> None:
    out.copy_(window_slots(requests, table, lens, width))


def _write_links(tree: Tree, lens: torch.Tensor, *outputs: torch.Tensor) -> None:
    values = (
        lens[:, None] + tree.depths,
        torch.arange(tree.depths.numel()),
        tree.first_child,
        tree.next_sibling,
    )
    for output, value in zip(outputs[:4], values, strict=True):
        output.copy_(value.view_as(output))


def _link_ngram_tree(mask: torch.Tensor, lens: torch.Tensor, *rest: Any) -> None:
    *outputs, bs, nodes = rest
    ancestors = mask.view(bs, nodes, nodes).bool().tril(-1)
    parents = torch.where(ancestors, torch.arange(nodes), -1).amax(2)
    _write_links(Tree.from_parents(parents, nodes), lens, *outputs)


def _link_chain(parents: Any, scores: Any, lens: torch.Tensor, mask: Any, *rest: Any) -> None:
    *outputs, _topk, _steps, nodes, _mask_mode = rest
    _write_links(Tree.chains(len(lens), nodes, "cpu"), lens, *outputs)


def _accept(tree: Tree, tokens: torch.Tensor, logits: torch.Tensor, info: Any) -> Accepted:
    return choose_path(tree._replace(tokens=tokens.long()), logits, info)


def _accept_tree(
    *,
    verify_input: Any,
    candidates: torch.Tensor,
    next_token_logits: torch.Tensor,
    sampling_info: Any,
    **_: Any,
) -> tuple[torch.Tensor, ...]:
    tree = tree_of(verify_input, len(candidates))
    path = _accept(tree, candidates, next_token_logits, sampling_info)
    on_path = torch.arange(path.rows.shape[1]) < path.lens[:, None]
    picks = torch.zeros(candidates.numel(), dtype=torch.int32)
    picks[path.rows[on_path]] = path.tokens[on_path].int()
    return picks, path.lens, torch.where(on_path, path.rows, -1)[:, : verify_input.max_tree_depth]


def _accept_dflash_block(
    _worker: Any,
    *,
    candidates: torch.Tensor,
    next_token_logits: torch.Tensor,
    sampling_info: Any,
    prefix_lens: torch.Tensor,
    **_: Any,
) -> Any:
    chains = Tree.chains(len(candidates), candidates.shape[1], "cpu")
    path = _accept(chains, candidates, next_token_logits, sampling_info)
    return as_block(path, prefix_lens)


def _fill_bonus(tokens: torch.Tensor, lens: torch.Tensor, out: torch.Tensor, width: int, bs: int) -> None:
    out.copy_(tokens.view(bs, width)[torch.arange(bs), lens - 1])


def _move_path(batch: Any, rows: torch.Tensor, _drafts: torch.Tensor, allocator: Any) -> None:
    on_path = rows >= 0
    front = batch.out_cache_loc.view(len(rows), -1)[:, : rows.shape[1]]
    allocator.get_kvcache().move_kv_cache(front[on_path], batch.out_cache_loc[rows[on_path]])


_KERNELS = "sglang.kernels.ops.speculative."
_WORKERS = "sglang.srt.speculative."


def register() -> None:
    """Stand in for a module that NGRAM imports, and that itself imports a GPU-only wheel."""
    module = sys.modules[_KERNELS + "reconstruct_tree"] = ModuleType("reconstruct_tree")
    vars(module)["reconstruct_indices_from_tree_mask_func"] = _link_ngram_tree


_TWINS: dict[str, Callable] = {
    _KERNELS + "cache_locs.assign_draft_cache_locs_contiguous_func": _draft_slots,
    _KERNELS + "eagle.fill_bonus_tokens_func": _fill_bonus,
    _KERNELS + "spec_tree.build_tree_kernel_efficient_func": _link_chain,
    _WORKERS + "dflash_utils.is_dflash_sampling_verify_available": lambda: True,
    _WORKERS + "dflash_worker_v2.DFlashWorkerV2._accept_block": _accept_dflash_block,
    _WORKERS + "eagle_utils._tree_accept": _accept_tree,
    _WORKERS + "spec_utils.move_accept_tokens_to_target_kvcache": _move_path,
}
HOOKS: Hooks = {target: (HookType.REPLACE, twin) for target, twin in _TWINS.items()}
