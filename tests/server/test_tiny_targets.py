"""One DDTREE server per kind of target, with the overlap scheduler and the prefix cache on."""

import collections
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from bench.tiny_models import ALPHABET, MASK, VOCAB
from sglang_ddtree import cli, table
from tests.support import cases
from tests.support.laws import assert_fits, exact_law
from tests.support.serving import assert_greedy, assert_same_answer, random_prompt, shortfall, start

PREVIOUS_SGLANG = version("sglang").startswith("0.")
CHECKPOINT_INTERVAL, BLOCK = 64, 6
COMMON = "--enable-custom-logit-processor --chunked-prefill-size 64"
FLAGS = {"dense": "", "hybrid": f"--mamba-track-interval {CHECKPOINT_INTERVAL} --max-running-requests 16"}


@pytest.fixture(scope="module", params=FLAGS)
def served(request, scratch, tiny, drafter):
    target, model = tiny(request.param)
    with start(scratch, target, f"{COMMON} --disable-overlap-schedule") as plain:
        features, stop_cases, stops = cases.record(plain)
    flags = f"{COMMON} {FLAGS[request.param]} --speculative-ddtree-budget 31 --enable-metrics"
    with start(scratch, target, flags, drafter) as client:
        yield SimpleNamespace(**locals(), hybrid=request.param == "hybrid")


def test_greedy_tokens_are_the_targets_with_side_branches_accepted(served):
    prompts = [random_prompt(length) for length in (1, 2, 17, 63, 64, 65, 150, 300)]
    answers = assert_greedy(served.client, served.model, prompts, tokens=120)
    # An answer that loops is soon drafted whole, on its first branch.
    assert sum(seen["side"] and seen["batch"] > 1 for a in answers for seen in served.client.rounds(a)) >= 30
    assert any(len(seen["path"]) > BLOCK for answer in answers for seen in served.client.rounds(answer))
    assert any(
        seen["side"] and len(seen["path"]) > 2 for answer in answers for seen in served.client.rounds(answer)
    )


@pytest.mark.parametrize(
    ("fault", "part"),
    [
        ("mask", "tree mask"),
        ("positions", "positions"),
        ("kv", "path's KV"),
        ("state", "recurrent state"),
    ],
)
def test_a_fault_fails_the_comparison_and_the_self_check(served, fault, part):
    verdict = served.client.self_check_verdicts()[fault]
    if fault == "state" and not served.hybrid:
        assert verdict == "passed"
        return
    assert part in verdict
    with served.client.fault(fault), pytest.raises(AssertionError):
        assert_greedy(served.client, served.model, [random_prompt(5), random_prompt(6)])


def test_a_hybrid_has_no_buffers_per_node_and_plans_for_what_it_has(served):
    facts = served.client.folder / "memory.json"
    assert facts.exists() == served.hybrid
    if served.hybrid:
        memory = json.loads(facts.read_text())
        assert memory["state_class"] == "State"  # not SpeculativeState
        assert memory["planned"] == pytest.approx(memory["allocated"], rel=0.05)


def test_a_drafter_without_finite_scores_costs_only_speed(served):
    with served.client.fault("nan drafter"):
        assert_greedy(served.client, served.model, [random_prompt(5), random_prompt(20)])


@pytest.fixture(scope="module")
def feature_answers(served):
    """All features at once, so that each shares its batches with others."""
    requests = {name: dict(prompt=cases.PROMPT) | case for name, case in cases.FEATURES.items()}
    # Also in plain decoding, an untruncated seeded draw changes if its batch holds a truncated one.
    alone = {name: requests.pop(name) for name in ("seeded", "seeded with logprobs")}
    alone["free, alone"] = requests["free"]
    with served.client.fault("fixed weights"):
        answers = {name: served.client.generate(**case) for name, case in alone.items()}
        return answers | dict(zip(requests, served.client.generate_all(requests.values()), strict=True))


@pytest.mark.parametrize("feature", cases.FEATURES)
def test_a_feature_gives_the_plain_servers_answer_and_still_speculates(served, feature_answers, feature):
    if "seeded" in feature and PREVIOUS_SGLANG:
        pytest.skip("this SGLang ignores seeds, also in plain decoding")
    answer = feature_answers[feature]
    assert_same_answer(answer, served.features[feature])
    if feature not in ("free", "streamed", "logprobs", "to the context limit"):
        assert answer["output_ids"] != served.features["free"]["output_ids"]
    # SGLang keeps one token a round for a processor, unless that can declare how it reads drafts.
    if "processor" not in feature and feature != "eos":
        assert answer["meta_info"]["spec_accept_length"] > 1.2


def test_a_free_request_speculates_beside_features_as_it_does_alone(served, feature_answers):
    """The scorer's weights are all that requests share, and they are held still."""
    beside, alone = (served.client.rounds(feature_answers[name]) for name in ("free", "free, alone"))
    assert max(seen["batch"] for seen in beside) >= 4
    ends = [
        [seen["prefix"] for seen in rounds if seen["prefix"] < len(cases.PROMPT) + 39]
        for rounds in (beside, alone)
    ]
    assert ends[0] == ends[1]


def test_metrics_count_what_the_rounds_accepted(served):
    def read():
        time.sleep(0.5)
        families = text_string_to_metric_families(served.client.http.request("/metrics").text)
        return collections.Counter({
            (s.name.removeprefix("sglang:ddtree_"), s.labels.get("depth", s.labels.get("budget"))): s.value
            for family in families for s in family.samples if "ddtree" in s.name
        })  # fmt: skip

    before, answer, after = read(), served.client.generate(random_prompt(12), 60), read()
    rounds, new = served.client.rounds(answer), after - before
    assert new["rounds_total", "31"] == len(rounds)
    for depth in range(4):
        assert new["accepted_total", str(depth)] == sum(len(seen["path"]) > depth for seen in rounds)
    assert new["off_top_tokens_total", None] >= sum(seen["side"] for seen in rounds) > 0
    assert after["budget", None] == 31
    assert after["tau", None] > 1 > after["off_top_share", None] > 0


def test_ab_tells_a_fault_from_rounding_and_table_asks_a_server(served, tmp_path, capsys):
    # A fault needs some rounds to show, and most answers of this model end at once.
    texts = ["".join(ALPHABET[token] for token in random_prompt(6, seed)) for seed in range(48)]
    answers = served.client.generate_all([dict(prompt=text, ignore_eos=False) for text in texts])
    ranked = sorted(zip((len(answer["output_ids"]) for answer in answers), texts, strict=True))
    (tmp_path / "prompts.txt").write_text("\n".join(text for _, text in ranked[-8:]))
    common = ["--prompts", f"{tmp_path}/prompts.txt", "--max-tokens", "60"]
    url, brief = served.client.url, ["--concurrency", "2", "--repeats", "1"]
    with served.client.fault("positions"), pytest.raises(SystemExit, match="1"):
        cli.main(["ab", "--url", f"ddtree={url}", *common, *brief, "--out", f"{tmp_path}/ab"])
    assert "Do not switch: the output of ddtree is wrong" in capsys.readouterr().out
    cli.main(["table", f"{tmp_path}/table", "--target", str(served.target), "--url", url, *common])
    assert table.read(tmp_path / "table").any()


def test_stops_cut_an_accepted_run_where_plain_decoding_stops(served):
    for ours, plain in zip(served.client.generate_all(served.stop_cases), served.stops, strict=True):
        assert_same_answer(ours, plain)


def test_sampled_tokens_follow_the_targets_law(served):
    """The first token comes from prefill; the next two come from the tree."""
    settings = [
        dict(temperature=1.0),
        dict(temperature=1.5, top_k=5),
        dict(temperature=0.8, top_p=0.8),
        dict(temperature=1.2, min_p=0.2),
        dict(temperature=1.4, top_k=8, top_p=0.9, min_p=0.1),
        dict(temperature=0),
    ]
    draws, prompt = 1000, random_prompt(4)
    sampling = [setting | dict(max_new_tokens=3, ignore_eos=True) for setting in settings] * draws
    answers = served.client.post(
        "/generate", input_ids=[prompt] * len(sampling), sampling_params=sampling
    ).json()

    with torch.no_grad():
        pairs = torch.cartesian_prod(torch.arange(VOCAB), torch.arange(VOCAB))
        logits = served.model(torch.cat([torch.tensor(prompt).expand(len(pairs), -1), pairs], 1)).logits[
            :, -3:
        ]
    for index, setting in enumerate(settings[:-1]):
        laws = torch.stack([exact_law(row, **setting) for row in logits.flatten(0, 1)]).view(
            VOCAB, VOCAB, 3, VOCAB
        )
        law = torch.einsum("a,ab,abc->bc", laws[0, 0, 0], laws[:, 0, 1], laws[:, :, 2])
        seen = collections.Counter(
            tuple(answer["output_ids"][1:]) for answer in answers[index :: len(settings)]
        )
        counts = torch.tensor([seen[pair] for pair in itertools.product(range(VOCAB), repeat=2)]).view(
            VOCAB, VOCAB
        )
        for view in (torch.flatten, lambda x: x.sum(0), lambda x: x.sum(1)):
            # Batches form by timing, so every run draws anew, and it makes 45 of these tests.
            assert_fits(view(counts), view(law), false_alarms=1e-9)
    (greedy,) = {tuple(answer["output_ids"]) for answer in answers[len(settings) - 1 :: len(settings)]}
    assert shortfall(served.model, prompt, list(greedy)) == 0


def test_several_samples_of_one_prompt_differ(served):
    answers = served.client.generate(cases.PROMPT, temperature=1.0, n=3)
    assert len({tuple(answer["output_ids"]) for answer in answers}) == 3


def test_sampling_masks_are_those_of_the_accepted_nodes(served):
    answer = served.client.generate(
        cases.PROMPT, temperature=1.0, top_k=3, request=dict(return_sampling_mask=True)
    )
    with torch.no_grad():
        logits = served.model(torch.tensor([cases.PROMPT + answer["output_ids"]])).logits[0]
    expected = logits[len(cases.PROMPT) - 1 : -1].topk(3).indices.tolist()
    assert list(map(set, answer["meta_info"]["output_token_sampling_mask"])) == list(map(set, expected))


def test_an_answer_serves_as_a_cached_prefix(served):
    """On a hybrid the hit is a checkpoint that a round left, in some cases from within a side branch."""
    prompts = [random_prompt(length, seed=2) for length in range(44, 60)]
    answers = assert_greedy(served.client, served.model, prompts, tokens=30)
    assert any(
        seen["side"] and seen["prefix"] + 1 < CHECKPOINT_INTERVAL <= seen["prefix"] + len(seen["path"])
        for answer in answers
        for seen in served.client.rounds(answer)
    )
    assert any(
        seen["prefix"] < CHECKPOINT_INTERVAL < seen["prefix"] + len(seen["path"])
        for answer in answers
        for seen in served.client.rounds(answer)
    )
    logprobs = dict(return_logprob=True, top_logprobs_num=3)
    again = [
        dict(prompt=p + a["output_ids"], tokens=8, request=logprobs)
        for p, a in zip(prompts, answers, strict=True)
    ]
    cached = served.client.generate_all(again)
    served.client.flush()
    for hit, cold in zip(cached, served.client.generate_all(again), strict=True):
        assert hit["meta_info"]["cached_tokens"] >= CHECKPOINT_INTERVAL > cold["meta_info"]["cached_tokens"]
        assert_same_answer(hit, cold)


@torch.no_grad()
def test_draft_logits_are_those_of_the_reference_model(served, drafter):
    """After a chunked prefill, after side branches, and on a cached prefix; the window is 8."""
    reference = pytest.importorskip("dflash.model").DFlashDraftModel.from_pretrained(drafter).eval()
    prompt, block = random_prompt(100, seed=3), reference.block_size
    # The bias makes it repeat itself, so that paths grow longer than a block.
    cold = served.client.generate(prompt, 80, logit_bias=(bias := {"4": 3, "5": 3}))
    cached = served.client.generate(prompt := prompt + cold["output_ids"], logit_bias=bias)
    assert cached["meta_info"]["cached_tokens"] >= 64
    tokens = torch.tensor([prompt + cached["output_ids"]])
    states = served.model(tokens, output_hidden_states=True).hidden_states
    context = torch.cat([states[layer + 1] for layer in reference.target_layer_ids], -1)
    rounds = [
        seen for a in (cold, cached) for seen in served.client.rounds(a) if seen["prefix"] < tokens.shape[1]
    ]
    assert len(rounds) > 5
    assert any(len(seen["path"]) > block for seen in rounds[:-2])
    for seen in rounds:
        length = seen["prefix"]
        noise = torch.tensor([[tokens[0, length], *[MASK] * (block - 1)]])
        hidden = reference(
            position_ids=torch.arange(length + block)[None],
            noise_embedding=served.model.get_input_embeddings()(noise),
            target_hidden=context[:, :length],
        )
        expected = served.model.lm_head(hidden[0, 1:])
        torch.testing.assert_close(torch.tensor(seen["draft_logits"]), expected, atol=1e-3, rtol=0)


def test_aborted_requests_leave_their_neighbours_and_successors_alone(served):
    def abort_after(events):
        body = dict(
            input_ids=random_prompt(30, events),
            sampling_params=dict(max_new_tokens=400, ignore_eos=True),
        )
        stream = served.client.http.stream(**body)
        served.client.post(
            "/abort_request", rid=next(itertools.islice(stream, events, None))["meta_info"]["id"]
        )
        return list(stream)[-1]["meta_info"]["finish_reason"]["type"]

    with ThreadPoolExecutor(4) as pool:
        endings = pool.map(abort_after, (1, 3, 6, 10))
        assert_greedy(served.client, served.model, [random_prompt(n, seed=4) for n in range(3, 15)])
    assert list(endings) == ["abort"] * 4
    time.sleep(0.5)  # idle, so that the scheduler counts its slots
    assert_greedy(served.client, served.model, [random_prompt(8, seed=5)])
