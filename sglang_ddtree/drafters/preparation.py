"""`prepare`: each setting from the config, else an option, else a known drafter, else measurement."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sglang_ddtree.drafters import fit, known, layouts, report
from sglang_ddtree.drafters.architecture import read_architecture
from sglang_ddtree.drafters.checkpoint import local_files, read_checkpoint, read_config
from sglang_ddtree.drafters.layouts import Settings
from sglang_ddtree.errors import UserError
from sglang_ddtree.terminal import progress_bars, show

# The shortest window of a published drafter. One that is too short costs less than one too long.
_USUAL_WINDOW, _USUAL_BLOCK = 2048, 16
_LEAST_ACCURACY = 0.15  # guessing the commonest word gives about 0.05
_TARGET_KEYS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")


class Preparation:
    def __init__(self, drafter: str, target: str, with_config: bool) -> None:
        self.checkpoint = read_checkpoint(drafter, with_config)
        self.found = read_architecture(self.checkpoint)
        self.target_name, self.target = target, layouts.flattened(read_config(target))
        if absent := [key for key in _TARGET_KEYS if key not in self.target]:
            raise UserError(
                f"{target} has no config.json with {absent[0]}", "Pass the model to serve as --target"
            )
        self.values = layouts.read_settings(self.checkpoint.config)
        self.origins = dict.fromkeys(self.values, "its config")
        self.config = layouts.flattened(self.checkpoint.config)
        fit.check_config(self.config, self.found)
        self.config |= self.found.config() | ({"vocab_size": self.found.vocab} if self.found.vocab else {})

    def fill(self, values: dict[str, Any], origin: str) -> None:
        for field, value in values.items():
            if field not in self.values:
                self.values[field], self.origins[field] = value, origin

    def take_options(self, given: dict[str, Any]) -> None:
        for field, value in given.items():
            if self.values.get(field, value) != value:
                raise UserError(
                    f"--{field.replace('_', '-')} is {report.shown(value)}, "
                    f"but the config says {report.shown(self.values[field])}",
                    "Remove the option, or add --ignore-config",
                )
        self.fill(given, "your option")
        fit.check_settings(self.values, self.found, self.target)

    def take_known(self) -> None:
        local = Path(self.target_name)
        if entry := known.look_up(
            self.found, f"{self.target_name} {local.resolve() if local.exists() else ''}"
        ):
            self.fill(entry.settings._asdict(), f"known: {entry.name}")

    def unknown(self) -> list[str]:
        """The settings that are missing, and that short text can reveal."""
        return [field for field in report.LABELS if field not in (*self.values, "window", "causal")]

    def measure(self, weights: dict, check_given: bool) -> None:
        from sglang_ddtree.drafters import likelihood, search

        show("Running the target over its own text ...")
        model, tokenizer = likelihood.load_target(self.target_name)
        score = likelihood.Likelihood(model, tokenizer, weights, self.config.get("rms_norm_eps", 1e-6))
        masks, depth = search.mask_candidates(tokenizer, self.target["vocab_size"]), len(score.hidden[0, 0])
        ids, base = search.usual_layer_ids(self.found.captured, depth), self.target.get("rope_theta", 1e4)
        start = Settings(ids, masks[0], _USUAL_BLOCK, base, (), _USUAL_WINDOW)._replace(**self.values)
        fields = [field for field in search.FIELDS if check_given or field not in self.values]
        with progress_bars() as bars:

            def track(choices: Sequence[Settings], field: str) -> Iterable[Settings]:
                bar = bars.add_task(f"{report.LABELS[field]} ({len(searcher.tried)} passes so far)")
                yield from bars.track(choices, task_id=bar)
                bars.remove_task(bar)

            searcher = search.Search(score, masks, self.found.layers, depth, track)
            best = searcher.best(start, fields)
            rivals = {field: searcher.runners_up(best, field) for field in fields}
        accuracy = score.accuracy(best)
        show(report.measurements(best._asdict(), rivals))
        show(f"Mean log-likelihood {searcher.mean(best):.3f}; {accuracy:.0%} of first choices are right.")
        if accuracy < _LEAST_ACCURACY:
            raise UserError(
                "under no settings that were tried does the drafter predict this target",
                "Check that it was trained for it" + ("" if check_given else ", or add --measure"),
            )
        for field in fields:
            value = getattr(best, field)
            if field not in self.values:
                sure = all(lead.sure for _, lead in rivals[field])
                self.fill({field: value}, "measured" if sure else "measured; a runner-up is as good")
            elif searcher.lead(best, best._replace(**{field: self.values[field]})).sure:
                raise UserError(
                    f"{report.LABELS[field]}: {report.shown(self.values[field])} ({self.origins[field]}) "
                    f"predicts worse than {report.shown(value)}",
                    f"Run again with --ignore-config --{field.replace('_', '-')} {report.shown(value)}",
                )
            else:
                self.origins[field] += "; measurement agrees"


def prepare(options: Any) -> None:
    out = options.out
    if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists", "Name a new folder as --out")
    job = Preparation(options.drafter, options.target, not options.ignore_config)
    show(report.architectures(job.found, job.config, job.target))
    fit.check_target(job.config, job.target)
    show("The drafter fits the target. Their heads and depths need not match.")
    job.take_options({f: value for f in Settings._fields if (value := getattr(options, f)) is not None})
    job.take_known()
    if not (out or options.measure):
        show(report.settings(job.values, job.origins))
        if not job.checkpoint.has_weights:
            show(f"{options.drafter} holds a header and no weights.")
        elif job.unknown():
            show("Add --measure to find the rest, or --out DIR to find it and write a folder to serve.")
        return

    local_files(job.checkpoint)  # an absent weight is reported before the slow imports
    from sglang_ddtree.drafters.weights import load_weights, write_folder

    weights = load_weights(job.checkpoint, job.target["vocab_size"])
    if options.measure or job.unknown():
        job.measure(weights, options.measure)
    job.fill({"window": _USUAL_WINDOW}, "not determined; assumed")
    show(report.settings(job.values, job.origins))
    if out:
        config = layouts.write_config(job.checkpoint.config, job.found, Settings(**job.values), job.target)
        write_folder(out.resolve(), weights, config)
        flags = ["--speculative-algorithm", "DDTREE", "--speculative-draft-model-path", str(out)]
        show(f"Wrote {out}. Serve it with: {shlex.join(flags)}")
