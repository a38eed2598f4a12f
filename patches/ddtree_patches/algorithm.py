"""Registers DDTREE, which the scheduler treats as DFLASH with a wider verify pass.

To SGLang the pass is a chain of N tokens; only our backends know that it is a tree.
Retired by: a DFlash worker whose verify width and attention are a plugin's to choose.
"""

from typing import Any

from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo

from ddtree_patches import hooks, releases
from sglang_ddtree.errors import RefusedError
from sglang_ddtree.settings import ALGORITHM, read_budget
from sglang_ddtree.widths import Widths


class DDTree(CustomSpecAlgo):
    def _as_dflash(self) -> bool:
        return True

    is_dflash = is_dflash_family = uses_block_verify = _as_dflash
    supports_target_verify_for_draft = supports_sampling_barrier = _as_dflash
    supports_prefill_shared_read_done = _as_dflash

    def get_num_tokens_per_req_for_target_verify(self, num_draft_tokens: int, is_draft_worker: bool) -> int:
        from sglang.srt.runtime_context import get_spec

        return get_spec().speculative_dflash_block_size if is_draft_worker else num_draft_tokens

    def resolve_max_speculative_num_draft_tokens(self, server_args: Any) -> int:
        """The slots that a round writes: the drafter's block can be wider than the tree."""
        from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view

        resolved, vocab = resolving_view(server_args), model_config_of(server_args).vocab_size
        block = resolved.speculative_dflash_block_size
        return max(block, *Widths.plan(read_budget(), resolved.device, block, vocab).every)


def _worker_class(_: Any) -> type:
    releases.adapt_for_worker()
    from ddtree_patches import gdn_memory, graphs, seeds, startup, weights
    from sglang_ddtree.worker import DDTreeWorker

    hooks.apply({**gdn_memory.HOOKS, **graphs.HOOKS, **seeds.HOOKS, **startup.HOOKS, **weights.HOOKS})
    return DDTreeWorker


class _Refused(CustomSpecAlgo):
    """Stands in on another SGLang release, where an error from `install` would only be logged."""

    def handle_server_args(self, server_args: Any) -> None:
        raise RefusedError(f"SGLang {releases.installed()} is not supported", releases.REINSTALL)


def install() -> None:
    supported = releases.is_supported()
    if supported:
        from ddtree_patches import arguments

        arguments.install()
    spec_class = DDTree if supported else _Refused
    SpeculativeAlgorithm.register(ALGORITHM, supports_overlap=True, spec_class=spec_class)(_worker_class)
