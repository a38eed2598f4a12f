"""DDTREE's steps in the resolution of server arguments.

Retired by: a `handle_server_args` for plugins that runs before the attention backend is chosen.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from sglang_ddtree import refusals
from sglang_ddtree.settings import (
    ALGORITHM,
    BUDGET_FLAG,
    MAX_BLOCK,
    RefusedError,
    read_budget,
    read_self_check,
)

# Without --max-running-requests: SGLang's own limit under speculation, or fewer requests if
# their trees would pass this many rows, each of which holds fp32 logits.
_DEFAULT_REQUESTS = 48
_DEFAULT_ROWS = 2048


def _choose_backend(arguments: Any) -> None:
    resolved = resolving_view(arguments)
    refusals.check_request_for_ddtree(arguments)
    refusals.check_features(resolved)
    read_budget(resolved.device)
    read_self_check()
    if resolved.device == "cuda" and resolved.attention_backend is None:
        # FA3 is the fastest on Hopper, and plans nothing on the host.
        hopper = torch.cuda.get_device_capability()[0] == 9
        declare_resolution(arguments, ALGORITHM, attention_backend="fa3" if hopper else "flashinfer")


def _size_round(arguments: Any) -> None:
    from sglang.srt.configs.hybrid_arch import mambaish_config

    resolved, target = resolving_view(arguments), model_config_of(arguments)
    recurrent = mambaish_config(target) is not None
    refusals.check_target(target, recurrent)
    drafter = _drafter_config(resolved)
    refusals.check_drafter(drafter)

    budget, block = read_budget(resolved.device), resolved.speculative_dflash_block_size
    block = drafter.resolve_block_size(default=16) if block is None else block
    # A round can leave one checkpoint of recurrent state, so a path must not cross two.
    longest = min(MAX_BLOCK, resolved.mamba_track_interval) if recurrent else MAX_BLOCK
    if not 2 <= block <= longest:
        raise RefusedError(
            f"the draft block is {block}",
            f"Set --speculative-dflash-block-size from 2 to {longest}",
        )
    paths = sum(target.vocab_size**depth for depth in range(1, block))
    if budget > paths:
        raise RefusedError(f"a block has only {paths} paths", f"Set {BUDGET_FLAG} to at most that")
    requests = resolved.max_running_requests or min(_DEFAULT_REQUESTS, _DEFAULT_ROWS // (budget + 1))
    declare_resolution(
        arguments,
        ALGORITHM,
        speculative_num_draft_tokens=budget + 1,
        speculative_dflash_block_size=block,
        speculative_num_steps=1,
        speculative_eagle_topk=1,
        # The worker replaces the drafter's backend; this is the cheapest one to build first.
        speculative_draft_attention_backend="triton"
        if resolved.device == "cuda"
        else resolved.attention_backend,
        max_running_requests=requests,
    )


def _drafter_config(resolved: Any) -> Any:
    from sglang.srt.arg_groups.speculative_hook import _load_draft_hf_config
    from sglang.srt.speculative.dflash_utils import is_dmtp_draft_config, parse_dflash_draft_config

    path = resolved.speculative_draft_model_path
    remedy = "Pass a DFlash drafter's folder or hub id as --speculative-draft-model-path"
    try:
        config = _load_draft_hf_config(resolved)
    except (OSError, ValueError) as error:
        raise RefusedError(f"the config of the drafter {path!r} cannot be read ({error})", remedy) from error
    if is_dmtp_draft_config(config) or not any("DFlash" in name for name in config.architectures or ()):
        raise RefusedError(f"{path!r} holds {config.architectures}, not a DFlash drafter", remedy)
    return parse_dflash_draft_config(draft_hf_config=config)


def _check_final(arguments: Any) -> None:
    refusals.check_features(resolving_view(arguments))


def _add(step: str, ours: Callable[[Any], None], first: bool = False) -> None:
    @register_resolution_hook(step)
    def run(arguments: Any, stock: Callable[[Any], None]) -> None:
        chosen = (resolving_view(arguments).speculative_algorithm or "").upper() == ALGORITHM
        for action in ((ours, stock) if first else (stock, ours)) if chosen else (stock,):
            action(arguments)


def install() -> None:
    _add("handle_missing_default_values", _choose_backend)
    # SGLang's step reads the drafter's config too, and reports a missing one less clearly.
    _add("handle_speculative_decoding", _size_round, first=True)
    _add("handle_monokernel", _check_final)
