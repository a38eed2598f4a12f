"""Each test starts a server of its own, with several settings that do not hide each other."""

import base64
import io
import json
import subprocess
import sys

import pytest
import torch
from PIL import Image

from bench.tiny_models import CONTEXT, save_drafter
from sglang_ddtree import table
from sglang_ddtree.prompts import load_tokenizer
from sglang_ddtree.server import ServerFailedError
from tests.support.serving import (
    assert_greedy,
    assert_same_answer,
    child_env,
    random_prompt,
    shortfall,
    start,
)


def test_one_node_and_a_drafter_with_a_shorter_context(scratch, tiny):
    """The tree is narrower than the draft block, which must still fit at the context limit."""
    target, model = tiny("hybrid")
    save_drafter(scratch / "short", max_position_embeddings=64, block_size=16)
    with start(scratch, target, "--speculative-ddtree-budget 1", scratch / "short") as client:
        answers = assert_greedy(client, model, [random_prompt(CONTEXT - 42), random_prompt(60)])
        assert any(len(seen["path"]) == 2 for answer in answers for seen in client.rounds(answer))


@pytest.mark.parametrize(
    ("kind", "budget", "flags"),
    [("dense", 64, "--page-size 4 --disable-overlap-schedule"), ("hybrid", 16, "--page-size 16")],
)
def test_pages_and_retraction(scratch, tiny, drafter, kind, budget, flags):
    target, model = tiny(kind)
    flags += f" --speculative-ddtree-budget {budget} --max-total-tokens 768 --schedule-conservativeness 0.1"
    # Whether the cache runs out depends on how fast requests finish, so SGLang is also told to retract.
    with start(
        scratch, target, flags, drafter, SGLANG_TEST_RETRACT="1", SGLANG_TEST_RETRACT_INTERVAL="15"
    ) as client:
        answers = assert_greedy(client, model, [random_prompt(n) for n in range(16, 32)], tokens=150)
        assert any(answer["meta_info"]["num_retractions"] for answer in answers)
        assert_greedy(client, model, [random_prompt(5)])


def test_the_largest_tree_up_to_the_context_limit(scratch, tiny, drafter):
    target, model = tiny("hybrid")
    flags = "--speculative-ddtree-budget 511 --page-size 64 --context-length 128"
    with start(scratch, target, flags, drafter) as client:
        answers = assert_greedy(client, model, [random_prompt(n) for n in (87, 63, 64, 65)])
        rounds = [seen for answer in answers for seen in client.rounds(answer)]
        assert max(seen["batch"] for seen in rounds) == 4
        assert max(seen["path"][-1] for seen in rounds) > 256


def test_two_ranks_agree_on_widths_and_trees(scratch, tiny, selector_drafter):
    """A mixture of experts, a DFlash2 drafter, a table, and the budget `auto`."""
    target, model = tiny("moe")
    table.write(scratch / "table", table.build([random_prompt(200)]), load_tokenizer(target))
    flags = f"--tp-size 2 --max-running-requests 4 --speculative-ddtree-table {scratch}/table"
    with start(scratch, target, flags, selector_drafter) as client:
        answers = assert_greedy(client, model, [random_prompt(n) for n in (3, 30, 31, 70)], tokens=150)
        assert len({len(seen["tokens"]) for answer in answers for seen in client.rounds(answer)}) > 1
        assert "Its budget starts at" in client.log()
        assert any(seen["side"] for answer in answers for seen in client.rounds(answer))
        with client.fault("near ties"):
            answers.append(client.generate(random_prompt(9), temperature=1.0, top_p=0.9))
        for answer in answers:
            first, second = (
                [(seen["tokens"], seen["path"], seen["bonus"]) for seen in client.rounds(answer, rank)]
                for rank in (0, 1)
            )
            assert first == second != []


def test_two_replicas(scratch, tiny, drafter):
    target, model = tiny("dense")
    with start(
        scratch,
        target,
        "--dp-size 2 --speculative-ddtree-budget 15 --speculative-ddtree-scorer marginal",
        drafter,
    ) as client:
        answers = assert_greedy(client, model, [random_prompt(n) for n in range(3, 9)])
        assert {answer["meta_info"]["dp_rank"] for answer in answers} == {0, 1}


def test_positions_after_an_image(scratch, tiny, drafter):
    target, _ = tiny("vision")
    picture = io.BytesIO()
    Image.fromarray(torch.randint(256, (128, 160, 3), dtype=torch.uint8).numpy()).save(picture, "PNG")
    logprobs = dict(return_logprob=True, top_logprobs_num=2)
    image = dict(image_data=base64.b64encode(picture.getvalue()).decode())
    cases = [
        dict(prompt="ab<|vision_start|><|image_pad|><|vision_end|>cde", request=logprobs | image),
        dict(prompt="abcde", request=logprobs),
    ]
    answers = []
    for algorithm in (None, drafter):
        with start(
            scratch, target, "--skip-server-warmup --speculative-ddtree-budget 15", algorithm
        ) as client:
            answers.append(client.generate_all(cases))
    for plain, ours in zip(*answers, strict=True):
        assert_same_answer(ours, plain)
        assert any(seen["side"] and seen["batch"] == 2 for seen in client.rounds(ours))
    assert answers[0][0]["meta_info"]["prompt_tokens"] == 7 + 20


def test_the_engine_serves_without_a_parser(tiny, drafter, tmp_path):
    target, model = tiny("dense")
    (tmp_path / "program.py").write_text(f"""
import json, sglang
if __name__ == "__main__":
    engine = sglang.Engine(
        model_path={str(target)!r}, device="cpu", dtype="float32",
        speculative_algorithm="DDTREE", speculative_draft_model_path={str(drafter)!r},
    )
    answer = engine.generate(input_ids=[3, 4], sampling_params=dict(temperature=0, max_new_tokens=30))
    print(json.dumps([answer["output_ids"], answer["meta_info"]["spec_accept_length"]]), flush=True)
    engine.shutdown()
""")
    env = child_env() | {"SGLANG_DDTREE_BUDGET": "15", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.run(
        [sys.executable, tmp_path / "program.py"], env=env, stdout=subprocess.PIPE, check=True
    )
    tokens, tau = json.loads(output.stdout.splitlines()[-1])
    assert shortfall(model, [3, 4], tokens) == 0
    assert tau > 1


def test_a_cache_too_small_for_one_tree_is_refused(scratch, tiny, drafter):
    flags = "--speculative-ddtree-budget 256 --max-total-tokens 256"
    with (
        pytest.raises(ServerFailedError, match=r"DDTREE cannot start.*514"),
        start(scratch, tiny("dense")[0], flags, drafter),
    ):
        pass
