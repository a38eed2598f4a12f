"""Arguments go through SGLang's real parser and resolution, with the plugin loaded."""

import os
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs, prepare_server_args
from transformers import AutoConfig

from bench.tiny_models import save_drafter
from sglang_ddtree import refusals
from sglang_ddtree.errors import RefusedError

CONFIGS = Path(__file__).parents[3] / "shared/configs"
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="resolves for the CPU platform")


@pytest.fixture
def resolve(tiny, drafter):
    load_plugins()

    def run(flags="", target=None, drafter=drafter, algorithm="ddtree"):
        words = ["--model-path", str(target or tiny("hybrid")[0]), "--device", "cpu"]
        words += ["--speculative-algorithm", algorithm, *flags.split()]
        words += ["--speculative-draft-model-path", str(drafter)] * bool(drafter)
        arguments = prepare_server_args(words)
        arguments.resolve_once()
        return resolving_view(arguments)

    with mock.patch.dict(os.environ):
        yield run


@pytest.mark.parametrize(
    ("flags", "variable", "rows", "block", "requests"),
    [
        ("", "", 6, 6, 48),
        ("--speculative-ddtree-budget AUTO", "3", 6, 6, 48),
        ("", " 63\r", 64, 6, 32),
        ("--speculative-ddtree-budget 511 --speculative-dflash-block-size 4", "3", 512, 4, 4),
        ("--speculative-ddtree-budget 1 --max-running-requests 7", "", 2, 6, 7),
    ],
)
def test_the_budget_is_independent_of_the_block(resolve, flags, variable, rows, block, requests):
    os.environ["SGLANG_DDTREE_BUDGET"] = variable
    resolved = resolve(flags)
    assert resolved.speculative_num_draft_tokens == rows
    assert resolved.speculative_dflash_block_size == block
    assert resolved.max_running_requests == requests


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *(
            (f"--speculative-ddtree-budget={text}", "from 1 to 511")
            for text in ("0", "512", "-3", "1.5", "many")
        ),
        ("--speculative-ddtree-self-check maybe", "on or off"),
        ("--speculative-ddtree-scorer best", "mixed or marginal"),
        ("--speculative-ddtree-table absent", "the table absent cannot be read"),
        ("--speculative-ddtree-table t --speculative-ddtree-scorer marginal", "reads no table"),
        ("--speculative-dflash-block-size 1", "from 2 to 64"),
        ("--speculative-dflash-block-size 2 --speculative-ddtree-budget 17", "only 16 paths"),
        ("--speculative-num-draft-tokens 4", "Remove it, and size the tree"),
        ("--speculative-num-steps 3", "Remove it, and size the tree"),
        ("--kv-cache-dtype nvfp4", "fp8_e4m3"),
        ("--pp-size 2", "--pp-size is not supported"),
        ("--tp-size 2 --attn-dp-size 2", "--attn-dp-size is not supported"),
        ("--disaggregation-mode decode", "--disaggregation-mode is not supported"),
        ("--lora-paths a=b", "--lora-paths is not supported"),
        ("--enable-hierarchical-cache", "--enable-hierarchical-cache is not supported"),
        ("--enable-linear-replayssm-spec", "form a chain"),
        ("--enable-return-routed-experts", "rejected nodes"),
        ("--speculative-draft-window-size 64", "--speculative-draft-window-size is not supported"),
        ("--speculative-accept-threshold-single 0", "only the target's own tokens"),
        ("--attention-backend triton --rl-on-policy-target fsdp", "--enable-deterministic-inference is not"),
        ("--device cuda --attention-backend trtllm_mha", "flashinfer, fa3, triton"),
        ("--device cuda --decode-attention-backend fa4", "flashinfer, fa3, triton"),
    ],
)
def test_a_refusal_names_its_cause_and_remedy(resolve, flags, message):
    with pytest.raises(RefusedError, match=re.escape(message)):
        resolve(flags)


def test_a_missing_or_wrong_drafter_is_refused(resolve, tiny, tmp_path):
    save_drafter(
        tmp_path / "domino",
        dflash_config=dict(
            projector_type="domino",
            gru_hidden_dim=8,
            emb_dim=8,
            pure_draft_prefix_len=1,
            shift_label=True,
        ),
    )
    for drafter, message in {
        None: "needs a DFlash drafter",
        tmp_path / "absent": "cannot be read",
        tmp_path: "not a folder with a config.json",
        tiny("dense")[0]: "not a DFlash drafter",
        tmp_path / "domino": "not a plain DFlash",
    }.items():
        with pytest.raises(RefusedError, match=message):
            resolve(drafter=drafter)


def test_a_drafter_that_needs_preparing_is_refused_with_the_command(resolve, tiny, speculators, tmp_path):
    faults = {
        "hidden_size 32, but the tensors have 64": dict(hidden_size=32),
        "its vocabulary is 99": dict(vocab_size=99),
        "number of target layers is 8": dict(num_target_layers=8),
        "layer id 7 is out of the range": dict(dflash_config=dict(target_layer_ids=[0, 7])),
    }
    drafters = {"layout of speculators": speculators, "with a config.json": speculators / "model.safetensors"}
    for index, (message, changes) in enumerate(faults.items()):
        save_drafter(drafters.setdefault(message, tmp_path / f"my drafter {index}"), **changes)
    for message, drafter in drafters.items():
        with pytest.raises(RefusedError, match=message) as refusal:
            resolve(drafter=drafter)
        command = shlex.split(refusal.value.remedy.split("`")[1])
        assert command[:5] == ["sglang-ddtree", "prepare", str(drafter), "--target", str(tiny("hybrid")[0])]


def test_other_recurrent_targets_are_refused(resolve, tmp_path):
    AutoConfig.for_model("qwen3_next", architectures=["Qwen3NextForCausalLM"]).save_pretrained(tmp_path)
    with pytest.raises(RefusedError, match="qwen3_next have no tree kernel"):
        resolve(target=tmp_path)


@pytest.mark.skipif(not CONFIGS.exists(), reason="the published configs are not beside the checkout")
@pytest.mark.parametrize(("name", "block"), [("Qwen3.6-27B-DFlash", 16), ("Qwen3.8-27B-DFlash2", 8)])
def test_published_configs_are_accepted(resolve, tmp_path, name, block):
    for folder, config in (("target", "Qwen--Qwen3.6-27B"), ("drafter", f"z-lab--{name}")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "config.json").write_bytes((CONFIGS / f"{config}.json").read_bytes())
    assert resolve("", tmp_path / "target", tmp_path / "drafter").speculative_dflash_block_size == block


def test_other_algorithms_are_left_alone(resolve):
    resolved = resolve("--speculative-ddtree-budget 0 --speculative-draft-window-size 64", algorithm="DFLASH")
    assert resolved.speculative_num_draft_tokens == 6


def test_every_refused_feature_is_a_server_argument_and_is_documented():
    manual = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    for required in refusals.UNSUPPORTED.values():
        for name in required:
            assert name in ServerArgs.__struct_fields__
            assert f"`--{name.replace('_', '-')}`" in manual
