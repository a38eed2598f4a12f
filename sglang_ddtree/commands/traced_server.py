"""`sglang.launch_server` for `demo --draw`: it appends each round's first tree to the file TRACE names."""

import json
import os
import runpy
from typing import Any

TRACE = "DDTREE_DEMO_TRACE"


def _note_round(_ledger: Any, tree: Any, path: Any, _first_choices: Any) -> None:
    seen = {
        "tokens": tree.tokens[0].tolist(),
        "parents": tree.parents[0].tolist(),
        "path": path.nodes[0, : int(path.lens[0])].tolist(),
        "bonus": int(path.bonus[0]),
    }
    with open(os.environ[TRACE], "a") as trace:
        print(json.dumps(seen), file=trace)


if __name__ in ("__main__", "__mp_main__"):  # the scheduler's process imports this module again
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang_ddtree.ledger.Ledger.add", _note_round, HookType.BEFORE)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
