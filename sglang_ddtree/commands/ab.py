"""Measures DDTREE against MTP and other algorithms on your model, and says whether to switch."""

import argparse
import math
from pathlib import Path

from sglang_ddtree import prompts
from sglang_ddtree.commands.options import add_server_flags, positive
from sglang_ddtree.server_flags import ARMS


def _temperature(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a temperature")
    return float(text)


def _named_url(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    if not name or not url.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"{text!r} is not like mtp=http://127.0.0.1:30000")
    return name, url


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = " (default: %(default)s)"
    parser.add_argument("--model", help="a folder or a hub id; with --url, only its tokenizer is read")
    parser.add_argument("--drafter", help="the DFlash drafter: a folder or a hub id")
    arms = parser.add_mutually_exclusive_group()
    arms.add_argument(
        "--arms", nargs="+", default=["mtp", "plain", "dflash", "ddtree"], metavar="ARM", help=ARMS + default
    )
    arms.add_argument("--url", nargs="+", type=_named_url, metavar="ARM=URL", help="measure running servers")
    parser.add_argument(
        "--mtp-steps",
        nargs="+",
        type=positive,
        default=[3, 5, 7],
        metavar="N",
        help="what `mtp` tries" + default,
    )
    sets = ", ".join([prompts.BUILT_IN, *prompts.PUBLIC])
    parser.add_argument("--prompts", nargs="+", default=[prompts.BUILT_IN], help=f"files, or some of {sets}")
    parser.add_argument(
        "--concurrency",
        nargs="+",
        type=positive,
        default=[1, 4, 16],
        metavar="N",
        help="requests at once" + default,
    )
    parser.add_argument(
        "--count",
        type=positive,
        default=15,
        metavar="N",
        help="prompts in a run, or twice its concurrency" + default,
    )
    parser.add_argument(
        "--max-tokens", type=positive, default=256, metavar="N", help="in an answer" + default
    )
    parser.add_argument(
        "--temperature", type=_temperature, default=0.0, metavar="T", help="for timing" + default
    )
    parser.add_argument(
        "--repeats", type=positive, default=3, metavar="N", help="runs of each kind" + default
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="a new folder for results and logs (default: ab-TIME)"
    )
    add_server_flags(parser)


def run(options: argparse.Namespace) -> None:
    from sglang_ddtree.ab.trial import run_trial

    run_trial(options)
