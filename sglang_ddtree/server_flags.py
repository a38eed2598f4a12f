"""A user's usual server flags, sorted into those of each algorithm and those that all share."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sglang_ddtree.drafters.admission import require_config
from sglang_ddtree.errors import UserError
from sglang_ddtree.settings import ALGORITHM, BUDGET, CUDA_BACKENDS

Flags = dict[str, list[str]]

ARMS = "mtp[-STEPS], plain, dflash, ddtree[-BUDGET] or ngram"
_ALGORITHM, _DRAFTER = "--speculative-algorithm", "--speculative-draft-model-path"
_MTP_STEPS = 3
_PATH_ENDINGS = ("-path", "-file", "-dir", "-template", "-table", "--model")


def words(flags: Flags) -> list[str]:
    return [word for name, values in flags.items() for word in (name, *values)]


def _group(arguments: Sequence[str]) -> Flags:
    flags: Flags = {}
    for word in arguments:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            values = flags[name] = [value] if equals else []
        elif flags:
            values.append(word)
        else:
            raise UserError(
                f"the server's flags begin with {word!r}", "Give only flags, such as --model-path"
            )
    for name, values in flags.items():
        if name.endswith(_PATH_ENDINGS) and len(values) == 1 and values[0] and Path(values[0]).exists():
            flags[name] = [str(Path(values[0]).absolute())]
    return flags


class ServerFlags(NamedTuple):
    """`mtp` holds the flags of the user's own speculation, whatever it is. No field holds the API key."""

    shared: Flags
    mtp: Flags
    drafted: Flags
    backends: Flags  # attention backends that DDTREE cannot use
    api_key: str | None

    @classmethod
    def sort(
        cls, arguments: Sequence[str], model: str | None = None, drafter: str | None = None
    ) -> "ServerFlags":
        flags = _group([*arguments, *(["--model-path", model] if model else [])])
        if "--config" in flags:
            raise UserError("--config may hide speculative settings", "Give its settings as flags")
        if "--model" in flags:
            flags = {"--model-path": flags.pop("--model")} | flags
        if not flags.get("--model-path"):
            raise UserError("no model is named", "Add --model-path to the server's flags")
        found = cls({}, {}, {}, {}, next(iter(flags.pop("--api-key", [])), None))
        uses_drafter = "".join(flags.get(_ALGORITHM, [])).upper() in (ALGORITHM, "DFLASH")
        for name, values in flags.items():
            if name.startswith(("--speculative-ddtree-", "--speculative-dflash-")):
                found.drafted[name] = values
            elif name.startswith("--speculative-") or name.endswith("-replayssm-spec"):
                (found.drafted if uses_drafter else found.mtp)[name] = values
            elif (
                name.endswith("attention-backend") and not {*values} <= {*CUDA_BACKENDS} and "mm-" not in name
            ):
                found.backends[name] = values
            else:
                found.shared[name] = values
        if drafter:
            require_config(drafter, found.model)
            found.drafted.update(_group([_DRAFTER, drafter]))
        return found

    @property
    def model(self) -> str:
        return self.shared["--model-path"][0]

    def own(self, arm: str) -> Flags:
        """What an arm adds to the shared flags. Plain `mtp` is the user's own setting, if there is one."""
        name, _, size = arm.partition("-")
        if size and not (size.isdecimal() and name in ("mtp", "ddtree")):
            name = ""
        if name in ("dflash", "ddtree") and _DRAFTER not in self.drafted:
            raise UserError(f"{name.upper()} needs a drafter", "Pass --drafter")
        match name:
            case "plain":
                return self.backends
            case "ngram":
                return self.backends | {_ALGORITHM: ["NGRAM"]}
            case "mtp" if self.mtp and not size:
                return self.backends | self.mtp
            case "mtp":
                steps = int(size or _MTP_STEPS)
                chain = {"eagle-topk": 1, "num-steps": steps, "num-draft-tokens": steps + 1}
                sized = {f"--speculative-{key}": [str(value)] for key, value in chain.items()}
                return self.backends | {_ALGORITHM: ["NEXTN"]} | self.mtp | sized
            case "dflash":
                stock = {key: values for key, values in self.drafted.items() if "-ddtree-" not in key}
                return self.backends | {_ALGORITHM: []} | stock | {_ALGORITHM: ["DFLASH"]}
            case "ddtree":
                ours = {key: values for key, values in self.drafted.items() if "-num-draft-tokens" not in key}
                return (
                    {_ALGORITHM: []}
                    | ours
                    | {_ALGORITHM: [ALGORITHM]}
                    | ({BUDGET.flag: [size]} if size else {})
                )
        raise UserError(f"there is no arm {arm!r}", f"Use {ARMS}")
