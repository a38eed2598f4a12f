"""Trees of chosen shapes, and the marks of kernel tests."""

import pytest
import torch

from ddtree_kernels.tree import Growth, Tree

# For bf16 arithmetic, which Triton's interpreter lacks, and for sizes that it is too slow for.
gpu_only = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make_trees(shapes, nodes, block, device="cpu"):
    """One tree per name: "chain" (as deep as the block allows), "star" or "random"."""
    all_parents = []
    for shape in shapes:
        parents, depths = [-1], [0]
        for node in range(1, nodes):
            able = [other for other in range(node) if depths[other] < block - 1]
            recent = able[-4:][torch.randint(min(4, len(able)), ())]
            wandering = able[torch.randint(len(able), ())] if node % 3 == 0 else recent
            parents.append({"chain": able[-1], "star": 0, "random": wandering}[shape])
            depths.append(depths[parents[-1]] + 1)
        all_parents.append(parents)
    return Tree.from_parents(torch.tensor(all_parents, device=device), block)


def build(ops, roots, candidates, logprobs, nodes):
    """The paper's tree."""
    growth = Growth.empty(len(roots), nodes, roots.device)
    tree = Tree.empty(len(roots), nodes, candidates.shape[1] + 1, roots.device)
    ops.build_tree(roots, candidates, logprobs, growth)
    ops.link(growth, tree)
    return tree


def path_to(tree, request, node):
    """The nodes from the root to `node`, from the parents alone."""
    path = []
    while node >= 0:
        path.insert(0, node)
        node = int(tree.parents[request, node])
    return path


def assert_same(ours, theirs):
    for name, left, right in zip(ours._fields, ours, theirs, strict=True):
        assert left.dtype == right.dtype, name
        assert torch.equal(left, right), name
