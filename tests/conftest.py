import functools
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined. Servers that tests start do not inherit it.
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="session")
def tiny(scratch):
    """tiny(kind) is the folder of a tiny target, and the same model in Transformers."""
    from bench.tiny_models import save_target

    return functools.cache(lambda kind: (scratch / kind, save_target(kind, scratch / kind)))


@pytest.fixture(scope="session")
def drafter(scratch):
    from bench.tiny_models import save_drafter

    # SGLang's compiled norm and RoPE kernels want a usual head size.
    save_drafter(scratch / "drafter", head_dim=64 if torch.cuda.is_available() else 16)
    return scratch / "drafter"
