import functools
import json
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from safetensors.torch import load_file, save_file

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


def _saved_drafter(folder, **options):
    from bench.tiny_models import save_drafter

    # SGLang's compiled norm and RoPE kernels want a usual head size.
    save_drafter(folder, head_dim=64 if torch.cuda.is_available() else 16, **options)
    return folder


@pytest.fixture(scope="session")
def drafter(scratch):
    return _saved_drafter(scratch / "drafter")


@pytest.fixture(scope="session")
def selector_drafter(scratch):
    """A DFlash2 drafter."""
    return _saved_drafter(scratch / "selector", selector=True)


@pytest.fixture(scope="session")
def speculators(scratch, drafter):
    """`drafter` in the layout of speculators, with a head over the odd tokens."""
    (folder := scratch / "speculators").mkdir()
    config = dict(
        architectures=["DFlashDraftModel"], speculators_model_type="dflash",
        aux_hidden_state_layer_ids=[1, 3], block_size=6, mask_token_id=1, draft_vocab_size=8,
        transformer_layer_config=json.loads((drafter / "config.json").read_text()) | dict(dflash_config=None),
    )  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    maps = {"d2t": torch.arange(1, 9), "t2d": torch.arange(16) % 2 == 1}
    heads = {"lm_head.weight": torch.randn(8, 64), "embed_tokens.weight": torch.randn(16, 64)}
    save_file(load_file(drafter / "model.safetensors") | maps | heads, folder / "model.safetensors")
    return folder
