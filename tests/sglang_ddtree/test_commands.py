"""The commands' logic that needs no server."""

import json
import subprocess
import sys
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from sglang_ddtree import cli, picture, prompts, table
from sglang_ddtree.ab import summary
from sglang_ddtree.ab.results import Arm, Results, Run
from sglang_ddtree.errors import UserError
from sglang_ddtree.server_flags import ServerFlags, words

ASK, REPLY = {"role": "user", "content": "café\u2028?"}, {"role": "assistant", "content": "abcabc"}


def test_help_loads_no_heavy_library():
    program = (
        "import sys, sglang_ddtree.cli; print({'torch', 'numpy', 'requests', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize(
    "record",
    [
        ASK["content"],
        {"prompt": ASK["content"]},
        [ASK | {"role": "User "}],
        {"messages": [ASK, REPLY]},
        {"body": {"messages": [ASK | {"content": [{"type": "text", "text": ASK["content"]}]}]}},
        {"conversations": [{"from": "human", "value": ASK["content"]}, {"from": "gpt", "value": "x"}]},
    ],
)
def test_every_layout_of_prompts_gives_the_same_chat(tmp_path, record):
    line = json.dumps(record, ensure_ascii=False)
    texts = {
        "a.jsonl": f"{line}\r\n\r\n{line}",
        "a.json": f"[{line},\n{line}]",
        "a.txt": f"{ASK['content']}\r\n" * 2,
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="")
        assert prompts.load(str(tmp_path / name)) == [[ASK]] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'"a"\n{"messages": [', "line 2 is not valid JSON"),
        (b'{"id": 1}', "line 1 holds no prompt"),
        (b'[{"role": "user"}]', "without content"),
        (b'[{"content": "a"}]', "without a role"),
        (b'[{"role": "user", "content": [{"type": "image_url"}]}]', "not text"),
        ('"a"'.encode("utf-16"), "not UTF-8"),
        (b"\n", "holds no prompt"),
    ],
)
def test_a_bad_file_of_prompts_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(UserError, match=message):
        prompts.load(str(tmp_path / "a.jsonl"))


def test_a_public_set_is_asked_for_by_name():
    with mock.patch("datasets.load_dataset", return_value=[{"prompt": ["first", "second"]}]) as load:
        assert prompts.load("mt-bench") == [prompts.as_chat("first")]
    load.assert_called_once_with("HuggingFaceH4/mt_bench_prompts", split="train")


def test_a_table_from_saved_outputs_is_tied_to_its_tokenizer(tmp_path, tiny):
    records = ["abcabc", {"text": "abcabc"}, {"messages": [ASK, REPLY]}, {"choices": [{"message": REPLY}]}]
    (tmp_path / "saved.jsonl").write_text("\n".join(map(json.dumps, records)))
    command = [
        "table",
        f"{tmp_path}/t",
        "--target",
        str(tiny("dense")[0]),
        "--outputs",
        f"{tmp_path}/saved.jsonl",
    ]
    cli.main(command)
    entries = table.read(tmp_path / "t", prompts.load_tokenizer(tiny("dense")[0]))
    assert entries.equal(table.build([[2, 3, 4] * 2] * 4))
    with pytest.raises(SystemExit, match="not a new file"):
        cli.main(command)
    with pytest.raises(UserError, match="another tokenizer"):
        table.read(tmp_path / "t", prompts.load_tokenizer(tiny("vision")[0]))
    save_file(
        {"entries": entries}, tmp_path / "later", {"kind": "sglang-ddtree n-gram table", "version": "2"}
    )
    with pytest.raises(UserError, match="has format 2"):
        table.read(tmp_path / "later")


def test_a_users_flags_are_sorted_by_algorithm():
    usual = "--model m --tp=2 --api-key k --attention-backend trtllm_mha --speculative-algorithm NEXTN"
    usual += " --speculative-num-steps 3 --enable-linear-replayssm-spec --speculative-ddtree-table t"
    flags = ServerFlags.sort(usual.split(), drafter="d")
    assert (words(flags.shared), flags.api_key) == (["--model-path", "m", "--tp", "2"], "k")
    assert " ".join(words(flags.own("ddtree-9"))).replace("--speculative-", "") == (
        "algorithm DDTREE ddtree-table t draft-model-path d ddtree-budget 9"
    )
    assert " ".join(words(flags.own("mtp-7"))).replace("--speculative-", "") == (
        "--attention-backend trtllm_mha algorithm NEXTN num-steps 7 --enable-linear-replayssm-spec "
        "eagle-topk 1 num-draft-tokens 8"
    )
    for arm in ("eagle", "plain-3", "mtp-x"):
        with pytest.raises(UserError, match="no arm"):
            flags.own(arm)


def make_arm(name, speeds, margin=0.1):
    """`speeds` are tok/s by concurrency; each run is off by a few percent."""
    random = np.random.default_rng(len(name))
    runs = [
        Run(concurrency, 1.0, [(100, 20, 0.1, 100 / speed * random.uniform(0.95, 1.05)) for _ in range(8)])
        for concurrency, speed in speeds.items()
        for _ in range(3)
    ]
    return Arm(name, [f"--{name}"], runs=runs, greedy_answers=[[1]], margin=margin)


@pytest.mark.parametrize(
    ("speeds", "margin", "verdict", "flags"),
    [
        ({1: 200, 8: 100}, 0.4, "Switch to DDTREE", "--ddtree"),
        ({1: 200, 8: 40}, 0.4, "Switch only if you mostly run at concurrency 1.", "--ddtree"),
        ({1: 100, 8: 50}, 0.4, "Do not switch: DDTREE is not clearly faster", "--mtp-7"),
        ({1: 90, 8: 45}, 0.4, "Do not switch: DDTREE is slower", "--mtp-7"),
        ({1: 200, 8: 100}, 7.0, "Do not switch: the output of ddtree is wrong", "--mtp-7"),
        ({}, None, "No verdict", None),
    ],
)
def test_the_verdict_is_against_the_best_mtp_at_each_load(speeds, margin, verdict, flags):
    arms = [
        make_arm("mtp-3", {1: 80, 8: 50}),
        make_arm("mtp-7", {1: 100, 8: 30}),
        make_arm("ddtree", speeds, margin),
    ]
    found = summary.summarize(Results({}, arms))
    assert found.verdict.startswith(verdict)
    assert found.flags == flags
    assert {row.concurrency: row.baseline for row in found.rows} == {1: "mtp-7", 8: "mtp-3"}
    assert all(row.tau == 99 / 20 and row.low <= row.ratio <= row.high for row in found.rows)


@given(st.lists(st.text(max_size=6), min_size=2, max_size=9), st.data())
def test_any_tokens_stay_text_in_the_picture(labels, data):
    parents = [-1, *(data.draw(st.integers(0, node - 1)) for node in range(1, len(labels)))]
    seen = {"tokens": list(range(len(labels))), "parents": parents, "path": [0, 1], "bonus": 0}
    drawn = ElementTree.fromstring(picture.draw(seen, lambda token: "<&" + labels[token]))
    places = [(text.get("x"), text.get("y")) for text in drawn.findall("{*}text") if text.text[:2] == "<&"]
    assert len(set(places)) == len(labels) + 1
