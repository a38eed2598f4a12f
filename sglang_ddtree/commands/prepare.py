"""Checks a drafter against its target, finds the settings that it lacks, and writes a folder to serve."""

import argparse
from pathlib import Path
from typing import Any

from sglang_ddtree.commands.options import numbers


def _yes_or_no(text: str) -> bool:
    if text not in ("yes", "no"):
        raise argparse.ArgumentTypeError("say yes or no")
    return text == "yes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("drafter", metavar="DRAFTER", help="a safetensors file, a folder or a hub id")
    parser.add_argument("--target", required=True, help="the model to serve: a folder or a hub id")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write a new folder, measuring what is unknown"
    )
    parser.add_argument(
        "--measure", action="store_true", help="measure every setting, and check the given ones"
    )
    parser.add_argument("--ignore-config", action="store_true", help="read the tensors alone")
    given = parser.add_argument_group("settings that a config does not give")
    given.add_argument(
        "--layer-ids", type=numbers, metavar="1,16,31", help="target layers whose output is read"
    )
    given.add_argument("--mask-token", type=int, metavar="ID")
    given.add_argument("--block", type=int, metavar="N", help="tokens in a block, the anchor included")
    given.add_argument("--rope-base", type=float, metavar="BASE")
    given.add_argument("--sliding-layers", type=numbers, metavar="0,1|none", help="the drafter's own layers")
    given.add_argument("--window", type=int, metavar="N", help="tokens that a sliding layer sees")
    given.add_argument("--causal", type=_yes_or_no, metavar="yes|no", help="default: only sliding layers are")


def run(options: Any) -> None:
    from sglang_ddtree.drafters.preparation import prepare

    prepare(options)
