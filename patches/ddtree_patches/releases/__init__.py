"""The SGLang releases that DDTREE supports. This is the only place that knows a version.

Everything else is written for the newest release. An older one has an adapter, which gives it the
newest's names. Retired by: dropping the older release, and with it its folder.
"""

import functools
import importlib
from importlib.metadata import version

from packaging.version import Version

ADAPTERS = {"1.0.1": None, "0.5.23": "v0_5_23"}
REINSTALL = f"Install sglang=={' or sglang=='.join(ADAPTERS)}, or choose another --speculative-algorithm"


def installed() -> str:
    return Version(version("sglang")).base_version


def is_supported() -> bool:
    return installed() in ADAPTERS


def adapt_for_worker() -> None:
    """This must precede any import of the worker."""
    for stage in ("arguments", "names", "worker"):
        adapt(stage)


@functools.cache
def adapt(stage: str) -> None:
    """Run a stage of the installed release's adapter, once: `arguments`, `names`, `worker` or `cpu`."""
    if adapter := ADAPTERS[installed()]:
        importlib.import_module(f"{__name__}.{adapter}.{stage}").install()
