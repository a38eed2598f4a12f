"""Runs each case of the kernel benchmark once, small and inside a graph capture.

SGLang's compiled samplers have no stand-in, so the calls to them are only checked against their
signatures.
"""

from unittest import mock

import torch

from tests.support.pretend_gpu import server  # noqa: F401 (it installs the pretend GPU)

# isort: split
import sgl_kernel
from sglang.kernels.ops import sampling
from sglang.kernels.ops.speculative import uno_tree, verify_sampling

from bench import kernels

sampling.softmax = mock.create_autospec(sampling.softmax, side_effect=lambda logits, **_: logits.softmax(-1))
verify_sampling.tree_speculative_sampling_target_only = mock.create_autospec(
    verify_sampling.tree_speculative_sampling_target_only
)
sgl_kernel.top_k_renorm_prob = sgl_kernel.top_p_renorm_prob = lambda probs, cut: probs
uno_tree._flashinfer_top_k = lambda logits, k, **_: logits.topk(k)

SMALL = kernels.Sizes(
    vocab=64,
    gdn_layers=1,
    gdn_heads=(1, 1),
    attention_layers=1,
    rows=(16,),
    batches=(1,),
    contexts=(40,),
)

for suite, cases in kernels.SUITES.items():
    for case in cases(SMALL):
        for run in filter(None, (case.ours, case.peer)):
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                run()
    print(suite)
