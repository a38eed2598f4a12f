"""`sglang-ddtree prepare`, through its command line."""

import json
import math
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from bench.tiny_models import VOCAB, save_drafter
from sglang_ddtree import cli
from sglang_ddtree.demo_model import DRAFTER, TARGET, download_target
from sglang_ddtree.drafters import known, layouts, search
from sglang_ddtree.drafters.architecture import Architecture, read_architecture
from sglang_ddtree.drafters.checkpoint import Checkpoint
from sglang_ddtree.drafters.layouts import Settings
from sglang_ddtree.drafters.model import Drafter

CONFIGS = Path(__file__).parents[4] / "shared/configs"
published = pytest.mark.skipif(
    not CONFIGS.exists(), reason="the published configs are not beside the checkout"
)
OPTIONS = "--layer-ids 0,2 --mask-token 1 --block 6 --rope-base 1e4 --sliding-layers 0 --window 8"


@pytest.fixture
def prepare(capsys, tiny):
    """Returns what was printed, with runs of spaces made one."""

    def run(drafter, flags="", target=None):
        cli.main(["prepare", str(drafter), "--target", str(target or tiny("dense")[0]), *flags.split()])
        return re.sub(" +", " ", capsys.readouterr().out)

    return run


def write_header(path, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = dict(dtype="BF16", shape=shape, data_offsets=[end, end := end + 2 * math.prod(shape)])
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return path


def shared(name):
    return json.loads((CONFIGS / f"{name}.json").read_text())


@published
@pytest.mark.parametrize(
    ("target", "ids"), [("Qwen3.6-27B-FP8", "1,16,31,46,61 known"), ("Qwen3.8-27B", "? not determined")]
)
def test_a_header_alone_gives_the_architecture_and_the_targets_name_the_rest(prepare, tmp_path, target, ids):
    (tmp_path / target).mkdir()
    shutil.copy(CONFIGS / "Qwen--Qwen3.6-27B.json", tmp_path / target / "config.json")
    header = write_header(tmp_path / "[red]d.safetensors", shared("z-lab--Qwen3.6-27B-DFlash.tensors"))
    report = prepare(header, target=tmp_path / target)
    for line in (
        "Layers 5 64", "heads 32/8 of 128 24/4 of 256", "Intermediate size 17408", "Captured layers 5",
        "1,730,213,120", "fits the target", f"layer ids {ids}", "[red]d.safetensors holds a header and no",
    ):  # fmt: skip
        assert line in report
    with pytest.raises(SystemExit, match="a header and no weights"):
        prepare(header, f"--out {tmp_path}/out", tmp_path / target)
    with pytest.raises(SystemExit, match="its hidden size is 5120, and the target's is 64"):
        prepare(header)


@published
def test_every_published_layout_is_read_and_the_known_drafters_agree():
    for entry in known.KNOWN:
        (path,) = (
            p for p in CONFIGS.glob(entry.name.replace("/", "--") + ".*json") if "tensors" not in p.name
        )
        config = json.loads(path.read_text())
        assert Settings(**layouts.read_settings(config)) == entry.settings
        assert all(layouts.flattened(config).get(k, 0) == v for k, v in entry.architecture.config().items())
    for name in ("speculators--Qwen3-8B-dflash.partial", "specforge--Qwen3-8B-DFlash.training"):
        found = layouts.read_settings(shared(name))
        assert (found["layer_ids"], found["mask_token"], found["rope_base"]) == (
            (1, 9, 17, 25, 33),
            151669,
            1e6,
        )


def test_the_report_loads_no_heavy_library(drafter, tiny):
    program = "import sys; from sglang_ddtree import cli; cli.main(); assert 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", program, "prepare", drafter, "--target", tiny("dense")[0]], check=True
    )


@given(
    st.tuples(*[st.integers(1, 9)] * 7, st.booleans()).map(lambda sizes: Architecture(*sizes)),
    st.integers(0, 3),
)
def test_shapes_determine_the_architecture(found, taps):
    if taps:
        found = found._replace(conv_taps=taps, conv_group=found.hidden, selector_rank=taps + 1, vocab=11)
    assert read_architecture(Checkpoint("x", found.shapes(), {})) == found


@pytest.mark.parametrize("selector", [False, True])
def test_shards_and_options_make_a_folder_that_drafts_as_the_original(prepare, tmp_path, tiny, selector):
    """Also our own drafter, which measures, against z-lab's classes on the written folder."""
    save_drafter(tmp_path / "whole", selector=selector)
    weights, shards = load_file(tmp_path / "whole/model.safetensors"), tmp_path / "shards"
    shards.mkdir()
    for part in (0, 1):
        save_file(
            {f"model.{k}": v for k, v in list(weights.items())[part::2]}, shards / f"{part}.safetensors"
        )
    before = {path: path.read_bytes() for path in shards.iterdir()}
    assert "Block size 6 your option" in prepare(shards, f"{OPTIONS} --out {tmp_path}/new/out")
    assert {path: path.read_bytes() for path in shards.iterdir()} == before
    assert "Target layer ids 0,2 its config" in prepare(tmp_path / "new/out")
    with pytest.raises(SystemExit, match="already exists"):
        prepare(shards, f"{OPTIONS} --out {shards}")

    classes = pytest.importorskip("dflash.model")
    kind = classes.DFlash2DraftModel if selector else classes.DFlashDraftModel
    reference = kind.from_pretrained(tmp_path / "new/out", dtype=torch.float32).eval()
    tokens, features, embeddings = (
        torch.randint(VOCAB, (1, 21)),
        torch.randn(1, 20, 128),
        torch.randn(VOCAB, 64),
    )
    ours = Drafter(weights, Settings((0, 2), 1, 6, 1e4, (0,), 8))(
        features, torch.tensor([[3, 17]]), tokens, embeddings
    )
    for own, anchor in zip(ours[0], (3, 17), strict=True):
        noise = embeddings[torch.tensor([[tokens[0, anchor], *[1] * 5]])]
        expected = reference(
            torch.arange(anchor + 6)[None], noise_embedding=noise, target_hidden=features[:, :anchor]
        )
        torch.testing.assert_close(own, expected[0, 1:], atol=1e-3, rtol=0)


def test_speculators_ids_and_reduced_vocabulary_are_translated(prepare, speculators, tmp_path):
    assert "Target layer ids 0,2 its config" in prepare(speculators, f"--out {tmp_path}/out")
    assert json.loads((tmp_path / "out/config.json").read_text())["has_own_lm_head"]
    small, wide = (
        load_file(at / "model.safetensors")["lm_head.weight"] for at in (speculators, tmp_path / "out")
    )
    hidden = torch.randn(50, 64)
    assert (hidden @ wide.T).argmax(1).tolist() == (2 * (hidden @ small.T).argmax(1) + 1).tolist()


def _edit_tensors(change):
    def spoil(folder):
        save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")

    return spoil


def _edit_bytes(change):
    return lambda folder: (path := folder / "model.safetensors").write_bytes(change(path.read_bytes()))


def _edit_config(**changes):
    return lambda folder: save_drafter(folder, **changes)


class _Trap:
    def __reduce__(self):
        return pytest.fail, ("a checkpoint was executed",)


FAULTS = {
    "truncated: it has": _edit_bytes(lambda content: content[:-100]),
    "truncated within its header": _edit_bytes(lambda content: content[:100]),
    "not a safetensors file": _edit_bytes(lambda _: b""),
    "damaged header": _edit_bytes(lambda content: content.replace(b"shape", b"shave")),
    "Git LFS pointer": _edit_bytes(
        lambda _: b"version https://git-lfs.github.com/spec/v1\nsize 3460432504\n"
    ),
    "is a pickle": _edit_bytes(lambda _: pickle.dumps(_Trap())),
    "a pickle, which": lambda folder: torch.save(_Trap(), folder / "model.safetensors"),
    "an EAGLE head": _edit_tensors(
        lambda _: {n: torch.ones(2) for n in ("fc.weight", "midlayer.mlp.weight")}
    ),
    "a full model": _edit_tensors(lambda _: {"model.embed_tokens.weight": torch.ones(2)}),
    "lacks the tensor layers.1.mlp.up_proj": _edit_tensors(
        lambda w: {k: w[k] for k in w if "1.mlp.up" not in k}
    ),
    "has the tensor gru.weight": _edit_tensors(lambda w: w | {"gru.weight": torch.ones(2)}),
    r"norm.weight is \[3\], not \[64\]": _edit_tensors(lambda w: w | {"norm.weight": torch.ones(3)}),
    "layer id 4 is out of the range 0 to 3": _edit_config(dflash_config=dict(target_layer_ids=[0, 4])),
    "mask token 16 is out of the range": _edit_config(dflash_config=dict(mask_token_id=16)),
    "3 target layer ids are given, but fc.weight fuses 2": _edit_config(
        dflash_config=dict(target_layer_ids=[0, 1, 2])
    ),
    "do not ascend": _edit_config(dflash_config=dict(target_layer_ids=[2, 0])),
    "not a list of int": _edit_config(dflash_config=dict(target_layer_ids="0,2")),
    "num_attention_heads 8, but the tensors have 4": _edit_config(num_attention_heads=8),
    "its vocabulary is 99": _edit_config(vocab_size=99),
    "not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "two files": lambda folder: shutil.copy(folder / "model.safetensors", folder / "copy.safetensors"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_gets_one_message_and_nothing_is_written(prepare, tmp_path, message):
    save_drafter(tmp_path / "drafter")
    FAULTS[message](tmp_path / "drafter")
    with pytest.raises(SystemExit, match=message):
        prepare(tmp_path / "drafter", f"--out {tmp_path}/out")
    assert [path.name for path in tmp_path.iterdir()] == ["drafter"]


def test_an_option_does_not_silently_lose_to_the_config(prepare, drafter):
    with pytest.raises(SystemExit, match="--block is 4, but the config says 6"):
        prepare(drafter, "--block 4")
    assert "Block size 4 your option" in prepare(drafter, "--block 4 --ignore-config")


def test_a_hub_id_is_read_by_its_headers(prepare):
    with pytest.raises(SystemExit, match="is a full model"):
        prepare(TARGET)


@settings(max_examples=15)
@given(truth=st.sets(st.integers(0, 63), min_size=5, max_size=5).map(lambda ids: tuple(sorted(ids))))
def test_the_search_finds_five_of_64_layers_in_few_passes(truth):
    def score(tried, _thorough):
        distance = sum(abs(a - b) ** 0.5 for a, b in zip(tried.layer_ids, truth, strict=True))
        return torch.linspace(0, 1, 9) - distance - int(tried.mask_token != 8)

    start = Settings(search.usual_layer_ids(5, 64), 7, 16, 1e7, (), 2048)
    searcher = search.Search(score, [7, 8], 5, 64, lambda choices, _: choices)
    assert searcher.best(start, search.FIELDS) == start._replace(layer_ids=truth, mask_token=8)
    assert len(searcher.tried) < 1500


def test_measurement_corrects_layer_ids_that_are_off(prepare, tmp_path, monkeypatch):
    """On the real model. The search is kept to the ids, and starts from the config's wrong ones."""
    monkeypatch.setattr(search, "FIELDS", ("layer_ids",))
    shutil.copytree(DRAFTER, tmp_path / "drafter")
    config = json.loads((DRAFTER / "config.json").read_text())
    config["dflash_config"]["target_layer_ids"] = [1, 15, 27]
    (tmp_path / "drafter/config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match=r"1,15,27 \(its config\) predicts worse than 1,14,27"):
        prepare(tmp_path / "drafter", "--measure", download_target())
