"""Compile every kernel for one NVIDIA architecture without a GPU, and print its resources as JSON.

    python -m tests.support.ahead_of_time 90

The real launchers run on meta tensors at Qwen3.6-27B's shapes, so what is compiled has the
constants, warps and alignment hints of a real launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.runtime.jit import JITFunction

from ddtree_kernels import attention, gdn
from ddtree_kernels.evidence import Drafts
from ddtree_kernels.ops import KERNELS
from ddtree_kernels.sample import DRAWS, Law
from ddtree_kernels.tree import Growth, Tree
from sglang_ddtree.scorers import Mixed, Sizes

VOCAB, BLOCK, BS = 248320, 16, 2


def use_target(architecture):
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)
    driver.get_current_device.return_value = 0
    driver.utils.get_device_properties.return_value = {
        "max_shared_mem": 232448,
        "multiprocessor_count": 132,
    }
    triton.runtime.driver.set_active(driver)


def resources(kernel, architecture):
    ptx = kernel.asm["ptx"]
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as source:
        source.write(ptx)
        source.flush()
        target = re.search(r"\.target (\w+)", ptx)[1]
        command = [
            get_ptxas(architecture).path,
            "-v",
            f"-arch={target}",
            source.name,
            "-o",
            "/dev/null",
        ]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {
        "registers": int(re.search(r"Used (\d+) registers", report)[1]),
        "spilled": int(re.search(r"(\d+) bytes spill stores", report)[1]),
        "shared": kernel.metadata.shared,
    }


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_tree(nodes):
    tree = Tree.empty(BS, nodes, BLOCK, "meta")
    found = KERNELS.top_candidates(blank(BS * (BLOCK - 1), VOCAB), nodes - 1)
    growth, requests = Growth.empty(BS, nodes, "meta"), blank(BS, dtype=torch.int64)
    KERNELS.build_tree(requests, *(x.view(BS, BLOCK - 1, -1) for x in found[:2]), growth)
    KERNELS.link(growth, tree)
    real = blank(BS, dtype=torch.float32)
    law = Law(real, real.int(), real, real, blank(BS, BLOCK, DRAWS, dtype=torch.float32))
    for sampling in (None, law):
        KERNELS.accept(tree, blank(BS * nodes, VOCAB, dtype=torch.float32), sampling)


def launch_mixture(nodes, table, pairs):
    scorer = Mixed(Sizes(BS, BS, nodes, BLOCK, VOCAB, 262144, "meta"), table)
    tree, requests = Tree.empty(BS, nodes, scorer.longest_path(nodes), "meta"), blank(BS, dtype=torch.int64)
    found = KERNELS.top_candidates(blank(BS * (BLOCK - 1), VOCAB), scorer.k)
    drafts = Drafts(requests, requests, *(x.view(BS, BLOCK - 1, -1) for x in found[:2]), pairs)
    scorer.grow(drafts, requests.int(), Growth.empty(BS, nodes, "meta"))
    path = KERNELS.follow(tree, tree.tokens)
    scorer.learn(requests, path, requests)
    KERNELS.tally(blank(4, nodes, dtype=torch.int64), tree, path, requests)


def launch_attention(nodes, heads, kv_heads, dim, cache=torch.bfloat16, window=-1):
    tree, lens = Tree.empty(BS, nodes, BLOCK, "meta"), blank(BS, dtype=torch.int64)
    keys = blank(4096, kv_heads, dim, dtype=cache)
    KERNELS.attend_tree(
        blank(BS * nodes, heads, dim),
        attention.Layer(keys, keys, 0.1, window),
        attention.Prefix(blank(4096, dtype=torch.int32), lens.int(), lens),
        attention.Block(tree.tokens.flatten(), tree.depths, tree.mask),
    )


def launch_gdn(nodes, state_dtype):
    tree, rows, slots = (
        Tree.empty(BS, nodes, 2 * BLOCK, "meta"),
        BS * nodes,
        blank(BS, dtype=torch.int32),
    )
    states = gdn.States(blank(48, 4, 10240, 3), blank(48, 4, 48, 128, 128, dtype=state_dtype))
    saved = gdn.Saved(blank(48, rows, 10240), blank(48, rows, 48, 2, dtype=torch.float32))
    weights = gdn.Weights(blank(10240, 4), blank(48, dtype=torch.float32), blank(48))
    KERNELS.gdn_verify(
        blank(rows, 10240), blank(rows, 48), blank(rows, 48), weights,
        gdn.States(*(x[0] for x in states)), slots, tree, gdn.Saved(*(x[0] for x in saved)),
    )  # fmt: skip
    for ends in (gdn.PathEnds(slots, slots.long()), gdn.PathEnds(slots, *[slots.long()] * 3)):
        KERNELS.gdn_commit(saved, blank(48, 10240, 4), states, tree, ends)


def main(architecture):
    use_target(architecture)
    # Triton has no e4m3 before sm_89, where the server refuses that cache type.
    fp8 = torch.float8_e4m3fn if architecture >= 89 else torch.float8_e5m2
    launches = {
        **{f"{nodes} nodes": lambda n=nodes: launch_tree(n) for nodes in (2, 64, 512)},
        "mixture": lambda: launch_mixture(64, None, None),
        "mixture, table and pairs": lambda: launch_mixture(
            512, blank(1 << 20, 4, dtype=torch.int64), blank(BS, BLOCK - 1, 16, 16, dtype=torch.float32)
        ),
        "27B attention": lambda: launch_attention(64, 24, 4, 256),
        "27B attention, fp8": lambda: launch_attention(512, 24, 4, 256, fp8),
        "8B attention": lambda: launch_attention(32, 32, 8, 128),
        "drafter attention": lambda: launch_attention(BLOCK, 32, 8, 128, window=2047),
        "GDN": lambda: launch_gdn(64, torch.float32),
        "GDN, bf16 state": lambda: launch_gdn(512, torch.bfloat16),
    }
    run, results = JITFunction.run, {}
    for case, launch in launches.items():

        def compile_only(kernel, *args, grid, warmup, case=case, **kwargs):
            compiled = run(kernel, *args, grid=grid, warmup=True, **kwargs)
            name = f"{case}: {kernel.module}.{kernel.__name__} {compiled.hash[:6]}"
            results[name] = resources(compiled, architecture)

        with mock.patch.object(JITFunction, "run", compile_only):
            launch()
    print(json.dumps(results))


if __name__ == "__main__":
    main(int(sys.argv[1]))
