"""PyTorch stand-ins for FlashInfer's, FA3's and SGLang's compiled kernels."""

import itertools
import math
import sys
from pathlib import Path
from unittest import mock

import torch

from bench import offline
from tests.support.pretend_gpu.device import on_device
from tests.support.pretend_gpu.graphs import launch, plain_torch


def _attend(queries, keys, values, scale, causal, output, log_norms):
    """One request: queries [n, Hq, D] and keys [s, Hk, D]; log_norms [n, Hq], natural."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (x.float().repeat_interleave(group, 1) for x in (keys, values))
    scores = torch.einsum("nhd,shd->nhs", queries.float(), keys) * scale
    if causal:
        future = torch.ones(len(queries), len(keys), dtype=torch.bool).triu(len(keys) - len(queries) + 1)
        scores.masked_fill_(future[:, None], -math.inf)
    output.copy_(torch.einsum("nhs,shd->nhd", scores.softmax(-1), values))
    if log_norms is not None:
        log_norms.copy_(scores.logsumexp(-1))


def _spans(starts):
    return [slice(*pair) for pair in itertools.pairwise(starts.tolist())]


class _FlashInferPrefill:
    """A plan is written to the integer workspace, as the real one is, and checked at each run."""

    workspace_size = None

    def plan(self, _floats, workspace, _pinned, query_starts, key_starts, *_):
        assert not on_device(query_starts) and not on_device(key_starts)
        with plain_torch():
            workspace.view(torch.int32)[: len(key_starts)] = key_starts
        return [0] * 15

    @staticmethod
    def _run(workspace, q, k, v, query_starts, key_starts, pages, output, log_norms, mask_mode, scale):
        assert torch.equal(workspace.view(torch.int32)[: len(key_starts)], key_starts), (
            "planned for other lengths"
        )
        assert mask_mode in (0, 1) and q.stride(-1) == 1
        k, v = (x.flatten(0, -3) for x in (k, v))
        for rows, span in zip(_spans(query_starts), _spans(key_starts), strict=True):
            slots = pages[span]
            own_norms = None if log_norms is None else log_norms[rows]
            _attend(q[rows], k[slots], v[slots], scale, mask_mode == 1, output[rows], own_norms)
        if log_norms is not None:
            log_norms /= math.log(2)

    def paged_run(self, _floats, workspace, _plan, q, k, v, qs, ks, pages, _last, out, lse, mode, *rest, **_):
        launch(self._run, workspace, q, k, v, qs, ks, pages, out, lse, mode, rest[10])


def _fa3(
    q, k_cache, v_cache, *, page_table, cache_seqlens, cu_seqlens_q, softmax_scale,
    causal=False, return_softmax_lse=False, out=None, **_,
):  # fmt: skip
    assert page_table.dtype == cache_seqlens.dtype == cu_seqlens_q.dtype == torch.int32
    assert len(page_table) == len(cache_seqlens) == len(cu_seqlens_q) - 1 and k_cache.dim() == 4

    def kernel(output, log_norms, table, lens, starts):
        for rows, pages, length in zip(_spans(starts), table, lens, strict=True):
            used = pages[: math.ceil(length / k_cache.shape[1])]
            keys, values = (cache[used].flatten(0, 1)[:length] for cache in (k_cache, v_cache))
            _attend(q[rows], keys, values, softmax_scale, causal, output[rows], log_norms.T[rows])

    output = torch.empty_like(q) if out is None else out
    log_norms = q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
    launch(kernel, output, log_norms, page_table, cache_seqlens, cu_seqlens_q)
    return (output, log_norms) if return_softmax_lse else output


def _no_jit(name, *args, **kwargs):
    raise NotImplementedError(f"the pretend GPU has no stand-in for the JIT kernel {name}")


def install():
    sys.path.append(str(Path(offline.__file__).with_name("stand_ins")))
    sys.modules["sgl_fa3"] = mock.Mock(__spec__=None)
    from sglang.srt.utils import custom_op

    # These operators are registered for CUDA tensors only; call the Python behind them.
    custom_op._call_directly_in_eager = lambda function, operator: function

    # Where a kernel will not build, SGLang mostly falls back to PyTorch.
    import sglang.kernels.jit.utils as jit

    jit.load_jit = _no_jit

    import flashinfer.prefill
    import sglang.kernels.ops.attention.flash_attention_v3 as fa3

    flashinfer.prefill.get_batch_prefill_module = lambda *args: _FlashInferPrefill()
    fa3.flash_attn_with_kvcache = _fa3
