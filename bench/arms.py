"""The algorithms that benchmarks compare, by short names, and a server for each."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.record import device
from sglang_ddtree.server import local_session, serve

NAMES = "plain, ngram, dflash, mtp-STEPS or ddtree-BUDGET"


def arm_flags(arm: str, drafter: str | Path) -> list[str]:
    name, _, size = arm.partition("-")
    drafted = ["--speculative-draft-model-path", str(drafter)]
    match name:
        case "plain":
            return []
        case "ngram":
            return ["--speculative-algorithm", "NGRAM"]
        case "dflash":
            return ["--speculative-algorithm", "DFLASH", *drafted]
        case "mtp":
            return (
                f"--speculative-algorithm NEXTN --speculative-eagle-topk 1 --speculative-num-steps {size} "
                f"--speculative-num-draft-tokens {int(size) + 1}"
            ).split()
        case "ddtree":
            return [
                "--speculative-algorithm",
                "DDTREE",
                *drafted,
                "--speculative-ddtree-budget",
                size or "auto",
            ]
    raise ValueError(f"{arm!r} is not {NAMES}")


@contextlib.contextmanager
def serve_arm(
    arm: str, target: str | Path, drafter: str | Path, flags: list[str], **options: Any
) -> Iterator[str]:
    log = Path(tempfile.mkdtemp(prefix=f"bench-{arm}-")) / "server.log"
    common = ["--model-path", str(target), "--device", device()]
    with serve([*common, *arm_flags(arm, drafter), *flags], log, **options) as url:
        yield url


def post(url: str, **body: Any) -> Any:
    response = local_session().post(url, json=body, timeout=600)
    if not response.ok:
        raise RuntimeError(f"{url}: {response.text}")
    return response.json()
