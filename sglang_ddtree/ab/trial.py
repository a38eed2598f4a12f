"""Runs the arms in turn. One that fails is reported, and the others go on."""

import argparse
import contextlib
import datetime
import functools
import itertools
import random
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from sglang_ddtree import prompts
from sglang_ddtree.ab import report
from sglang_ddtree.ab.measure import Workload, measure
from sglang_ddtree.ab.results import Arm, Results
from sglang_ddtree.ab.summary import summarize
from sglang_ddtree.client import Client, RequestFailedError
from sglang_ddtree.errors import UserError
from sglang_ddtree.server import device, serve
from sglang_ddtree.server_flags import ServerFlags, words
from sglang_ddtree.terminal import progress_bars, show

_WARM_UP = "Describe a walk through a harbour town on a winter morning, at length."


def _plan_arms(options: argparse.Namespace) -> tuple[list[Arm], str, bool]:
    """The arms, the model whose tokenizer they use, and whether its code is trusted."""
    if options.url:
        if options.server_flags or options.drafter or len(dict(options.url)) < len(options.url):
            raise UserError(
                "--url takes distinct names, and no drafter or server flags", "Correct the command"
            )
        model = options.model or Client(options.url[0][1]).request("/model_info").json()["tokenizer_path"]
        return [Arm(name, url=url) for name, url in options.url], model, False
    if not options.model and not options.server_flags:
        raise UserError("there is nothing to measure", "Pass --model and --drafter, or --url")
    flags = ServerFlags.sort(options.server_flags, options.model, options.drafter)
    tuned = ["mtp"] * bool(flags.mtp) + [f"mtp-{steps}" for steps in options.mtp_steps]
    arms: list[Arm] = []
    for name in (name for given in options.arms for name in (tuned if given == "mtp" else [given])):
        # The user's own setting of MTP may be one of those that are tried.
        if all(flags.own(name) != flags.own(arm.name) for arm in arms):
            arms.append(Arm(name, words(flags.shared | flags.own(name))))
    return arms, flags.shared.get("--tokenizer-path", [flags.model])[0], "--trust-remote-code" in flags.shared


def _plan_work(options: argparse.Namespace, model: str, trusted: bool) -> Workload:
    """The sources take turns, and each gives a seeded sample of its prompts."""
    sources = [prompts.load(name) for name in options.prompts]
    for name, chats in zip(options.prompts, sources, strict=True):
        if name != prompts.BUILT_IN:
            random.Random(0).shuffle(chats)
    mixed = [chat for turn in itertools.zip_longest(*sources) for chat in turn if chat]
    needed = mixed[: max(options.count, 2 * max(options.concurrency))]
    *encoded, warm_up = prompts.encode(
        prompts.load_tokenizer(model, trusted), [*needed, prompts.as_chat(_WARM_UP)]
    )
    sizes = sorted(set(options.concurrency)), options.count, options.repeats, options.max_tokens
    return Workload(encoded, warm_up, *sizes, options.temperature)


@contextlib.contextmanager
def _reach(arm: Arm, folder: Path) -> Iterator[Client]:
    if arm.url:
        yield Client(arm.url)
        return
    flags, log = ["--device", device(), "--random-seed", "0", *(arm.flags or ())], folder / f"{arm.name}.log"
    with serve(flags, log) as url:
        try:
            yield Client(url)
        except RequestFailedError as error:
            raise UserError(error.cause, f"See {log}") from error


def run_trial(options: argparse.Namespace) -> None:
    now = datetime.datetime.now().astimezone()
    folder = options.out or Path(f"ab-{now:%Y%m%d-%H%M%S}")
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} already exists", "Name a new folder as --out")
    arms, model, trusted = _plan_arms(options)
    work = _plan_work(options, model, trusted)
    settings = {
        name: getattr(options, name) for name in ("prompts", "count", "max_tokens", "temperature", "repeats")
    }
    about = {"model": model, "date": now.isoformat(timespec="seconds")}
    results = Results(about | settings | {name: version(name) for name in ("sglang", "sglang-ddtree")}, arms)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with progress_bars() as bars:
            for arm in arms:
                bar = bars.add_task(f"{arm.name}: starting", total=work.requests())
                advance = functools.partial(bars.update, bar, advance=1, description=arm.name)
                try:
                    with _reach(arm, folder) as client:
                        measure(client, work, arm, advance)
                except UserError as error:
                    arm.error = f"{error.cause}. {error.remedy}."
                    bars.update(bar, description=f"{arm.name}: failed")
                report.save(folder, results, summarize(results))
    finally:
        report.save(folder, results, summary := summarize(results))
        report.print_summary(summary)
        show(f"Wrote {folder / 'report.html'} and {folder / 'results.json'}.")
    if any(found.sound is not True for found in summary.agreements):
        sys.exit(1)
