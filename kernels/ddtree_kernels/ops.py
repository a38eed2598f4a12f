"""The operations of a round, as kernels for a GPU or as their twins for a CPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ddtree_kernels import (
    accept,
    attention,
    build,
    calibration,
    candidates,
    gdn,
    mixture,
    ngrams,
    tally,
    tree,
)


class Ops(NamedTuple):
    top_candidates: Callable[..., candidates.Candidates]
    build_tree: Callable[..., None]
    grow_mixed: Callable[..., None]
    link: Callable[..., None]
    attend_tree: Callable[..., torch.Tensor]
    gdn_verify: Callable[..., torch.Tensor]
    accept: Callable[..., accept.Accepted]
    follow: Callable[..., "accept.Accepted"]
    gdn_commit: Callable[..., None]
    remember: Callable[..., None]
    calibrate: Callable[..., None]
    tally: Callable[..., None]


KERNELS = Ops(
    candidates.top_candidates,
    build.build_tree,
    mixture.grow,
    tree.link,
    attention.attend_tree,
    gdn.verify,
    accept.accept,
    accept.follow,
    gdn.commit,
    ngrams.remember,
    calibration.calibrate,
    tally.tally,
)
TWINS = Ops(
    candidates.top_candidates_torch,
    build.build_tree_torch,
    mixture.grow_torch,
    tree.link_torch,
    attention.attend_tree_torch,
    gdn.verify_torch,
    accept.accept_torch,
    accept.follow_torch,
    gdn.commit_torch,
    ngrams.remember_torch,
    calibration.calibrate_torch,
    tally.tally_torch,
)


def ops_for(device: torch.device | str) -> Ops:
    return TWINS if torch.device(device).type == "cpu" else KERNELS
