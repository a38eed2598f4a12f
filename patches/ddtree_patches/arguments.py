"""DDTREE's steps in the resolution of server arguments.

Retired by: a `handle_server_args` for plugins that runs before the attention backend is chosen.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from ddtree_patches import releases
from sglang_ddtree import refusals, settings
from sglang_ddtree.drafters import admission
from sglang_ddtree.errors import RefusedError, UserError
from sglang_ddtree.settings import ALGORITHM, BUDGET, MAX_BLOCK
from sglang_ddtree.widths import Widths, paths_in_block

# Without --max-running-requests: SGLang's own limit under speculation, or fewer requests if
# their trees would pass this many rows, each of which holds fp32 logits.
_DEFAULT_REQUESTS = 48
_DEFAULT_ROWS = 2048


def _choose_backend(arguments: Any) -> None:
    releases.adapt("arguments")
    resolved = resolving_view(arguments)
    refusals.check_request_for_ddtree(arguments)
    refusals.check_features(resolved)
    settings.check_all()
    if resolved.device == "cuda" and resolved.attention_backend is None:
        # FA3 is the fastest on Hopper, and plans nothing on the host.
        hopper = torch.cuda.get_device_capability()[0] == 9
        declare_resolution(arguments, ALGORITHM, attention_backend="fa3" if hopper else "flashinfer")


def _size_round(arguments: Any) -> None:
    from sglang.srt.configs.hybrid_arch import mambaish_config

    resolved, target = resolving_view(arguments), model_config_of(arguments)
    recurrent = mambaish_config(target) is not None
    refusals.check_target(target, recurrent)
    drafter = _drafter_config(resolved, target)

    budget, block = settings.read_budget(), resolved.speculative_dflash_block_size
    block = drafter.resolve_block_size(default=16) if block is None else block
    # A round can leave one checkpoint of recurrent state, so a path must not cross two.
    longest = min(MAX_BLOCK, resolved.mamba_track_interval) if recurrent else MAX_BLOCK
    if not 2 <= block <= longest:
        raise RefusedError(
            f"the draft block is {block}",
            f"Set --speculative-dflash-block-size from 2 to {longest}",
        )
    if budget is not None and budget > (paths := paths_in_block(block, target.vocab_size)):
        raise RefusedError(f"a block has only {paths} paths", f"Set {BUDGET.flag} to at most that")
    _check_table(resolved)
    base = Widths.plan(budget, resolved.device, block, target.vocab_size).base
    requests = resolved.max_running_requests or min(_DEFAULT_REQUESTS, _DEFAULT_ROWS // base)
    declare_resolution(
        arguments,
        ALGORITHM,
        speculative_num_draft_tokens=base,
        speculative_dflash_block_size=block,
        speculative_num_steps=1,
        speculative_eagle_topk=1,
        # The worker replaces the drafter's backend; this is the cheapest one to build first.
        speculative_draft_attention_backend="triton"
        if resolved.device == "cuda"
        else resolved.attention_backend,
        max_running_requests=requests,
    )


def _drafter_config(resolved: Any, target: Any) -> Any:
    from sglang.srt.arg_groups.speculative_hook import _load_draft_hf_config
    from sglang.srt.speculative.dflash_utils import is_dmtp_draft_config, parse_dflash_draft_config

    path = resolved.speculative_draft_model_path
    admission.require_config(path, resolved.model_path)
    remedy = "Pass a DFlash drafter's folder or hub id as --speculative-draft-model-path"
    try:
        config = _load_draft_hf_config(resolved)
    except (OSError, ValueError) as error:
        cause = f"the config of the drafter {path!r} cannot be read ({error})"
        raise admission.refusal(cause, path, resolved.model_path) from error
    if is_dmtp_draft_config(config) or not any("DFlash" in name for name in config.architectures or ()):
        raise RefusedError(f"{path!r} holds {config.architectures}, not a DFlash drafter", remedy)
    parsed = parse_dflash_draft_config(draft_hf_config=config)
    refusals.check_drafter(parsed)
    admission.check_fit(path, config.to_dict(), resolved.model_path, target.hf_text_config.to_dict())
    return parsed


def _check_table(resolved: Any) -> None:
    if (path := settings.read_table()) is None:
        return
    from sglang_ddtree import prompts, table

    source = resolved.tokenizer_path or resolved.model_path
    try:
        table.read(path, prompts.load_tokenizer(source, resolved.trust_remote_code, resolved.revision))
    except UserError as error:
        raise RefusedError(error.cause, error.remedy) from error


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
    _add("handle_nvidia_megakernel", _check_final)
