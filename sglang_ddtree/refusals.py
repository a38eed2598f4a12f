"""What DDTREE cannot serve exactly, and so refuses at start.

SGLang guards several features by comparing the algorithm's name with "DFLASH". Those guards do
not see DDTREE, so each of those features is listed here.
"""

from typing import Any

import torch
from sglang.srt.environ import envs

from sglang_ddtree.errors import RefusedError
from sglang_ddtree.settings import BUDGET, CUDA_BACKENDS

_KV_CACHE_TYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
_HYBRID_MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")

# Server arguments that must be off or at the given value, by the reason.
UNSUPPORTED: dict[str, dict[str, object]] = {
    "a tree is verified within one group of tensor-parallel ranks": {
        "pp_size": 1,
        "attn_dp_size": 1,
        "attn_cp_size": 1,
        "dcp_size": 1,
        "enable_prefill_cp": False,
        "enable_cp_tp_group_sharing": False,
        "enable_layernorm_sp": False,
        "enable_two_batch_overlap": False,
        "disaggregation_mode": "null",
    },
    "tree attention reads a plain KV cache that stays on the device": {
        "enable_hierarchical_cache": False,
        "enable_hisparse": False,
        "enable_lmcache": False,
        "enable_flexkv": False,
        "enable_unified_memory": False,
        "enable_unified_cache_external_linker": False,
        "enable_page_major_kv_layout": False,
        "enable_kv_cache_sharding": False,
        "speculative_draft_window_size": None,
    },
    "it assumes that drafts form a chain": {
        "enable_linear_replayssm": False,
        "enable_linear_replayssm_spec": False,
        "enable_nvidia_megakernel": False,
        "enable_mixed_chunk": False,
        "enable_watermark": False,
        "speculative_adaptive": False,
        "speculative_use_block_verification": False,
        "speculative_use_rejection_sampling": False,
    },
    "its records would come from rejected nodes": {
        "enable_return_hidden_states": False,
        "return_hidden_states_mode": None,
        "enable_return_aux_hidden_states": False,
        "enable_return_routed_experts": False,
        "enable_return_indexer_topk": False,
    },
    "tree attention rounds differently at different batch sizes": {
        "enable_deterministic_inference": False,
    },
    "the drafter shares the target's embeddings and head, without adapters": {
        "enable_lora": False,
        "lora_paths": None,
    },
    "DDTREE emits only the target's own tokens": {
        "speculative_accept_threshold_single": 1.0,
        "speculative_accept_threshold_acc": 1.0,
        "speculative_token_map": None,
    },
}
# Arguments of other algorithms that DDTREE fills in itself, with what to do instead.
_OURS_TO_SET = {
    "speculative_num_draft_tokens": f"size the tree with {BUDGET.flag}",
    "speculative_num_steps": f"size the tree with {BUDGET.flag}",
    "speculative_eagle_topk": f"size the tree with {BUDGET.flag}",
    "speculative_draft_attention_backend": "the drafter will use DDTREE's attention kernel",
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_request_for_ddtree(arguments: Any) -> None:
    """Refuse the user's own arguments, before SGLang derives anything from them."""
    if arguments.speculative_draft_model_path is None:
        raise RefusedError(
            "it needs a DFlash drafter",
            "Pass its folder or hub id as --speculative-draft-model-path",
        )
    for name, instead in _OURS_TO_SET.items():
        if getattr(arguments, name) is not None:
            raise RefusedError(f"{_flag(name)} does not apply to it", f"Remove it, and {instead}")
    if envs.SGLANG_RAGGED_VERIFY_MODE.get() not in (None, "", "static"):
        raise RefusedError("every request verifies a whole tree", "Unset SGLANG_RAGGED_VERIFY_MODE")
    if envs.SGLANG_USE_HND_KVCACHE.get():
        raise RefusedError("tree attention reads the NHD layout", "Unset SGLANG_USE_HND_KVCACHE")


def check_features(arguments: Any) -> None:
    """Refuse features, whether the user or a model's defaults turned them on."""
    for reason, required in UNSUPPORTED.items():
        for name, neutral in required.items():
            value = getattr(arguments, name)
            if value not in (neutral, None, []):
                raise RefusedError(f"{_flag(name)} is not supported, as {reason}", "Remove it")
    for name in ("kv_cache_dtype", "speculative_draft_kv_cache_dtype"):
        if (value := getattr(arguments, name)) not in (None, *_KV_CACHE_TYPES):
            raise RefusedError(
                f"tree attention cannot read {_flag(name)} {value}",
                f"Use one of {', '.join(_KV_CACHE_TYPES)}",
            )
    if arguments.device not in ("cuda", "cpu") or torch.version.hip:
        raise RefusedError("its kernels are for NVIDIA GPUs", "Use --speculative-algorithm DFLASH")
    if arguments.device == "cuda":
        for name in ("attention_backend", "prefill_attention_backend", "decode_attention_backend"):
            if (value := getattr(arguments, name)) not in (None, *CUDA_BACKENDS):
                raise RefusedError(
                    f"{_flag(name)} {value} cannot verify a tree",
                    f"Remove it, or use one of {', '.join(CUDA_BACKENDS)}",
                )


def check_target(model_config: Any, has_recurrent_state: bool) -> None:
    """Refuse a target with a layer that mixes tokens in a way that we do not follow over a tree."""
    chain = "Use --speculative-algorithm DFLASH for this model"
    text_config = model_config.hf_text_config
    if has_recurrent_state and text_config.model_type not in _HYBRID_MODEL_TYPES:
        raise RefusedError(f"the recurrent layers of {text_config.model_type} have no tree kernel", chain)
    if (
        model_config.attention_arch.name != "MHA"
        or model_config.is_encoder_decoder
        or model_config.attention_chunk_size
        or model_config.head_dim != model_config.v_head_dim
    ):
        raise RefusedError(f"the attention of {text_config.model_type} has no tree kernel", chain)
    if model_config.is_hybrid_swa:
        raise RefusedError(
            "the target keeps a separate cache for its sliding-window layers",
            "Add --disable-hybrid-swa-memory",
        )


def check_drafter(config: Any) -> None:
    """Refuse drafters whose block is not a set of marginals; `config` is SGLang's parsed one."""
    if config.projector_type or config.corrector or config.is_mla:
        raise RefusedError(
            "the drafter is not a plain DFlash or DFlash2 model",
            "Use such a drafter, or --speculative-algorithm DFLASH",
        )


def check_capacity(cache_tokens: int, reserved: int) -> None:
    """`reserved`: the slots that the scheduler keeps past each request's prefix."""
    if cache_tokens <= 2 * reserved:
        raise RefusedError(
            f"each request reserves {reserved} tokens for its trees, and the KV cache holds {cache_tokens}",
            f"Lower {BUDGET.flag} below {max(2, cache_tokens // 4 - 1)}, "
            "or raise --mem-fraction-static or --max-total-tokens",
        )


def check_loaded(runner: Any) -> None:
    """Refuse what shows only once a model is loaded and its cache type is known."""
    model = runner.model
    unusual = [name for name, _ in model.named_parameters() if "sink" in name]
    unusual += [name for name, layer in model.named_modules() if getattr(layer, "xai_temperature_len", 0) > 0]
    if unusual:
        raise RefusedError(
            f"tree attention has no sinks and no temperature by position, and the model has {unusual[0]}",
            "Use --speculative-algorithm DFLASH for this model",
        )
    e4m3 = runner.kv_cache_dtype == torch.float8_e4m3fn
    if e4m3 and runner.device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        raise RefusedError(
            "Triton cannot read an fp8_e4m3 KV cache on this GPU",
            "Pass --kv-cache-dtype fp8_e5m2 or bf16",
        )
