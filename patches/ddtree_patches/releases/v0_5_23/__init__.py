"""Makes SGLang 0.5.23 look like 1.0.1, as far as DDTREE uses it. Each module is a stage of `adapt`."""

from typing import Any


def add(owner: Any, **names: Any) -> None:
    """Names are only ever added, so SGLang's own code behaves as before."""
    for name, value in names.items():
        assert not hasattr(owner, name), f"{owner} already has {name}"
        setattr(owner, name, value)
