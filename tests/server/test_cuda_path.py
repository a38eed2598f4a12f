"""The CUDA branches, with graphs: on a GPU if there is one, else on the pretend one."""

import importlib.util
import re

import pytest
import torch

from sglang_ddtree.client import RequestFailedError
from tests.support.serving import assert_greedy, random_prompt, start

REAL = torch.cuda.is_available()
FLAGS = (
    "--device cuda --dtype float16 --max-total-tokens 2048 --max-running-requests 4 "
    "--max-mamba-cache-size 24 --mem-fraction-static 0.5 --chunked-prefill-size 64 "
    "--sampling-backend pytorch "
    "--cuda-graph-bs-prefill 8 64 --mamba-track-interval 64 --skip-server-warmup"
)
# In fp16 a near tie can fall the other way; a wrong branch trails by whole units.
MARGIN = 0.1


@pytest.mark.parametrize(
    ("kind", "backend", "graphed"),
    [("hybrid", "fa3", "1 4"), ("hybrid", "flashinfer", "2"), ("dense", "triton", "1 4")]
    + [("dense", "fa3", "1 4"), ("dense", "flashinfer", "2"), ("hybrid", "triton", "4")] * REAL,
)
def test_rounds_are_exact_in_graphs_and_wait_for_nothing(
    scratch, tiny, drafter, selector_drafter, kind, backend, graphed
):
    """Three requests finish in turn: graphs run padded and full, and past them a round runs eagerly."""
    if REAL and backend == "fa3" and not importlib.util.find_spec("sgl_fa3"):
        pytest.skip("FA3 is not installed")
    target, model = tiny(kind)
    flags = f"{FLAGS} --attention-backend {backend} --cuda-graph-bs-decode {graphed} --page-size 4"
    # One server builds the paper's tree, and one has a DFlash2 drafter. `auto` changes width each round.
    auto = REAL or backend != "fa3"
    flags += "" if auto else " --speculative-ddtree-budget 7"
    flags += " --speculative-ddtree-scorer marginal" * (backend == "triton")
    flags += " --admin-api-key secret" * (kind == "dense")
    drafter = selector_drafter if backend == "fa3" else drafter
    launcher = "tests.support.watched_server" if REAL else "tests.support.pretend_gpu.server"
    with start(scratch, target, flags, drafter, launcher, gpu=True) as client:
        prompts = [random_prompt(length) for length in (1, 7, 58)]
        answers = assert_greedy(client, model, prompts, tokens=200 if REAL else 5, margin=MARGIN)
        assert sum(answer["meta_info"]["spec_accept_length"] for answer in answers) > 3.5
        (again,) = assert_greedy(client, model, [prompts[2] + answers[2]["output_ids"]], 2, MARGIN)
        assert again["meta_info"]["cached_tokens"] >= 64
        sampling = [dict(max_new_tokens=3, ignore_eos=True, top_k=5, top_p=0.9)] * 2
        sampled = client.http.generate(input_ids=prompts[:2], sampling_params=sampling)
        assert [len(answer["output_ids"]) for answer in sampled] == [3, 3]
        if kind == "dense":
            captures, client.http.api_key = client.log().count("DDTREE captured"), "secret"
            client.post("/update_weights_from_disk", model_path=str(target), recapture_cuda_graph=True)
            assert client.log().count("DDTREE captured") == 2 * captures > 0
            assert_greedy(client, model, prompts[1:2], 5, MARGIN)
        log = client.log()
        if backend == "triton" and not REAL:
            # A grammar reads the tree on the host, so the watch must stop this round.
            with pytest.raises(RequestFailedError):
                client.generate(prompts[1], regex="a+")
            assert "host sync in a round" in client.log()
    assert "passed its self-check" in log
    assert re.search("round: draft graphed, .*verify graphed", log)
    # Only the first round, in service the warm-up's, compiles. SGLang's copy into a graph is its own affair.
    later = re.split(r"verify \w+ at", log, maxsplit=1)[1]
    assert set(re.findall(r"compiled (\w+)", later)) <= {"_small_copy_kernel"}
    assert REAL or 0 < max(map(int, re.findall(r"draft graphed, .*?(\d+) launches", log))) <= 70
    assert len(set(re.findall(r"verify graphed at (\d+)", log))) >= 1 + auto
    assert bool(re.search("round: draft eager, .*verify eager", log)) == (graphed == "2")
