"""Published drafters' settings, for a copy that has lost its config.

Shapes alone do not identify a checkpoint, and targets of different generations share theirs too.
So an entry applies only if the target's name matches as well.
"""

import re
from typing import NamedTuple

from sglang_ddtree.drafters.architecture import Architecture
from sglang_ddtree.drafters.layouts import Settings


class Known(NamedTuple):
    name: str
    target: str
    architecture: Architecture
    settings: Settings


_27B = Architecture(layers=5, hidden=5120, heads=32, kv_heads=8, head_dim=128, intermediate=17408, captured=5)
KNOWN = (
    Known(
        "z-lab/Qwen3.6-27B-DFlash",
        "Qwen3.6-27B",
        _27B,
        Settings((1, 16, 31, 46, 61), 248070, 16, 1e7, (0, 1, 2, 3), 2048),
    ),
    Known(
        "z-lab/Qwen3.8-27B-DFlash2",
        "Qwen3.8-27B",
        _27B._replace(conv_taps=2, conv_group=16, selector_rank=256, vocab=248320),
        Settings((5, 19, 33, 47, 61), 248070, 8, 1e7, (0, 1, 2, 3, 4), 2048, causal=False),
    ),
    Known(
        "z-lab/Qwen3.6-35B-A3B-DFlash",
        "Qwen3.6-35B-A3B",
        _27B._replace(layers=6, hidden=2048, intermediate=6144, captured=8),
        Settings((1, 6, 11, 16, 22, 27, 32, 37), 248077, 16, 1e7, (0, 1, 2, 3, 4), 4096),
    ),
)


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def look_up(found: Architecture, target_name: str) -> Known | None:
    matches = (k for k in KNOWN if k.architecture == found and _letters(k.target) in _letters(target_name))
    return next(matches, None)
