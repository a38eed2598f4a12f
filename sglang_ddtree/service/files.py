"""The unit and the environment file. Users' paths and flags stay text in both."""

import os
import pwd
import re
import shlex
import site
import sys
from pathlib import Path

from sglang_ddtree import pages
from sglang_ddtree.client import API_KEY_VARIABLE
from sglang_ddtree.errors import UserError
from sglang_ddtree.server_flags import ServerFlags, words
from sglang_ddtree.service import ARM_VARIABLE, ARMS, FLAGS_VARIABLE, FORMAT, FORMAT_VARIABLE

_CARRIED = re.compile("(CUDA|NCCL|SGLANG|HF)_[A-Z0-9_]+|LD_LIBRARY_PATH|SSL_CERT_FILE|REQUESTS_CA_BUNDLE")


def _unit_path(path: str | Path) -> str:
    """systemd has no way to write the other special characters in every place that takes a path."""
    if found := re.search(r"""["'\\$*?\[\x00-\x1f]""", str(path)):
        raise UserError(f"systemd cannot use a path with {found[0]!r}, as {path} has", "Use another folder")
    return str(path).replace("%", "%%")


def _assignment(name: str, value: str) -> str:
    if re.search(r"[\x00-\x08\x0a-\x1f]", value):
        raise UserError(f"the value of {name} has a line break or a control character", "Remove it")
    return '{}="{}"'.format(name, re.sub(r'(["\\$`])', r"\\\1", value))


def _account(user: str) -> pwd.struct_passwd:
    try:
        account = pwd.getpwnam(user)
    except KeyError as error:
        raise UserError(
            f"there is no user {user!r}", "Create one with `useradd --system --create-home`"
        ) from error
    if account.pw_uid == 0:
        raise UserError("the service would run as root", "Name another account as --user")
    return account


def render(name: str, folder: Path, user: str, flags: ServerFlags) -> dict[Path, str]:
    """The text of the unit, then of its environment file."""
    if not re.fullmatch("[A-Za-z0-9][A-Za-z0-9_.-]*", name):
        raise UserError(f"{name!r} cannot name a unit", "Use letters, digits, - and _")
    if "--admin-api-key" in flags.shared or "--ssl-certfile" in flags.shared:
        raise UserError("the service takes no --admin-api-key and no TLS flags", "Put a proxy in front of it")
    account = _account(user)
    unit, environment = folder / f"{name}.service", folder / f"{name}.env"
    carried = {key: value for key, value in sorted(os.environ.items()) if _CARRIED.fullmatch(key)}
    carried |= {
        "HF_HOME": carried.get("HF_HOME", f"{account.pw_dir}/.cache/huggingface"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ.get('PATH', os.defpath)}",
        "PYTHONUSERBASE": site.getuserbase(),
        FORMAT_VARIABLE: FORMAT,
    }
    inherited_key = carried.pop(API_KEY_VARIABLE, "")
    shared = {"--host": ["127.0.0.1"], "--port": ["30000"]} | flags.shared
    by_arm = {f"{FLAGS_VARIABLE}_{arm.upper()}": flags.own(arm) for arm in ARMS}
    return {
        unit: pages.render(
            "unit.service",
            name=name,
            user=account.pw_uid,
            python=_unit_path(sys.executable),
            environment=_unit_path(environment),
            models=_unit_path(carried["HF_HOME"]),
        ),
        environment: pages.render(
            "service.env",
            name=name,
            arms=ARMS,
            arm=f"{ARM_VARIABLE}={ARMS[0]}",
            flags=[
                _assignment(at, shlex.join(words(own)))
                for at, own in ({FLAGS_VARIABLE: shared} | by_arm).items()
            ],
            key=_assignment(API_KEY_VARIABLE, flags.api_key or inherited_key),
            carried=[_assignment(*pair) for pair in carried.items()],
        ),
    }
