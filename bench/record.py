"""Results as data, with what is needed to compare them later."""

import datetime
import json
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sglang_ddtree.server import device

RESULTS = Path(__file__).with_name("results")
FORMAT = 1


def quantiles(values: list[float]) -> dict[str, float]:
    return {f"p{q}": round(float(np.percentile(values, q)), 4) for q in (10, 50, 90)}


class Record:
    """Rewrites its file at every row, so that a run that is cut short keeps what it measured."""

    def __init__(self, path: Path, **settings: Any) -> None:
        cpu = (
            f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}"
            if device() == "cpu"
            else None
        )
        self.path = path
        self.rows: list[dict[str, Any]] = []
        self.header = {
            "format": FORMAT,
            "date": datetime.date.today().isoformat(),
            "hardware": f"{cpu}, {torch.get_num_threads()} cores" if cpu else torch.cuda.get_device_name(),
            "versions": {name: version(name) for name in ("sglang", "torch", "triton")},
            "settings": settings,
        }

    def add(self, **row: Any) -> None:
        self.rows.append(row)
        print(json.dumps(row), flush=True)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self.header | {"rows": self.rows}, indent=1) + "\n")
