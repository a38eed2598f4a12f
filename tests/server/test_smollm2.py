"""A real model, the packaged drafter, and real clients."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from bench import public, served
from sglang_ddtree import cli
from sglang_ddtree.demo_model import DRAFTER, chat_prompts, download_target
from tests.support.serving import assert_greedy, child_env, command_line, start

PROMPTS = Path(__file__).parents[3] / "shared/prompts"
FLAGS = "--tool-call-parser qwen --reasoning-parser qwen3 --speculative-ddtree-budget 31"
FLAGS += " --constrained-json-disable-any-whitespace --decode-log-interval 1"
CORES = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"enum": [30, 31, 32]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "save_person", "parameters": PERSON, "strict": True}}
TOOLS = dict(tools=[TOOL], parallel_tool_calls=False, max_tokens=60)
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
CHATS = {
    "chat": {},
    "logprobs": dict(logprobs=True, top_logprobs=2),
    "stop and penalty": dict(stop=["."], frequency_penalty=0.5),
    "json schema": dict(
        response_format={"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
    ),
    "required tool": dict(TOOLS, tool_choice="required"),
    "named tool": dict(TOOLS, tool_choice={"type": "function", "function": {"name": "save_person"}}),
    "seeded": dict(temperature=0.8, top_p=0.9, seed=11),
    "reasoning": dict(extra_body={"chat_template_kwargs": {"enable_thinking": True}}),
}


def chat(client, **options):
    api = openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0)
    messages = [{"role": "user", "content": "Ada is 31 years old. Tell me about her."}]
    options = dict(temperature=0, max_tokens=40, extra_body=NO_THINKING) | options
    return api.chat.completions.create(model="default", messages=messages, **options)


def essence(completion):
    (choice,) = completion.choices
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    tops = (
        [[top.token for top in item.top_logprobs] for item in choice.logprobs.content]
        if choice.logprobs
        else None
    )
    reasoning = choice.message.reasoning_content
    return (
        choice.message.content,
        reasoning,
        calls,
        tops,
        choice.finish_reason,
        completion.usage.completion_tokens,
    )


@pytest.fixture(scope="module")
def target():
    return download_target()


class TestInFp32:
    @pytest.fixture(scope="class")
    def plain(self, scratch, target):
        with start(scratch, target, FLAGS, **CORES) as client:
            return {name: essence(chat(client, **options)) for name, options in CHATS.items()}

    @pytest.fixture(scope="class")
    def client(self, scratch, target, plain):
        with start(scratch, target, FLAGS, DRAFTER, **CORES) as client:
            yield client

    def test_greedy_tokens_are_the_targets(self, client, target):
        model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
        questions = [
            "What is 17 + 25?",
            "Write a Python function that reverses a list.",
            "Why is the sky blue?",
        ]
        for answer in assert_greedy(client, model, chat_prompts(target, questions), tokens=60):
            assert any(seen["side"] for seen in client.rounds(answer))

    @pytest.mark.parametrize("name", CHATS)
    def test_the_openai_client_gets_the_plain_servers_answer(self, client, plain, name):
        content, _, calls, *_ = found = essence(chat(client, **CHATS[name]))
        assert found == plain[name]
        if name in ("json schema", "required tool", "named tool"):
            assert set(json.loads(calls[0][1] if calls else content)) == {"name", "age"}

    def test_a_stream_adds_up_to_the_whole_answer(self, client, plain):
        parts = [chunk.choices[0].delta.content or "" for chunk in chat(client, stream=True) if chunk.choices]
        assert "".join(parts) == plain["chat"][0]

    def test_ab_measures_running_servers(self, client, tmp_path):
        urls = [f"{name}={client.url}" for name in ("mtp", "ddtree")]
        sizes = "--count 2 --max-tokens 12 --concurrency 1 --repeats 2"
        cli.main(["ab", "--url", *urls, *sizes.split(), "--out", str(tmp_path)])
        summary = json.loads((tmp_path / "results.json").read_text())["summary"]
        assert [(row["arm"], row["baseline"], row["tau"] > 1) for row in summary["rows"]] == [
            ("mtp", "mtp", True),
            ("ddtree", "mtp", True),
        ]
        assert "2 of 2 greedy answers equal mtp's" in summary["agreements"][1]["text"]

    def test_sglangs_serving_benchmark_runs(self, client, target, tmp_path):
        flags = (
            f"--backend sglang --base-url {client.url} --model {target} --output-file {tmp_path}/result.jsonl"
        )
        flags += " --dataset-name random-ids --num-prompts 6 --random-input-len 20 --random-output-len 12"
        subprocess.run(
            [sys.executable, "-m", "sglang.benchmark.serving", *flags.split()], env=child_env(), check=True
        )
        result = json.loads((tmp_path / "result.jsonl").read_text())
        assert result["completed"] == 6
        assert result["accept_length"] > 1


def test_bf16_passes_the_self_check_and_reaches_the_drafters_tau(scratch, target):
    with start(scratch, target, f"{FLAGS} --dtype bfloat16", DRAFTER, **CORES) as client:
        verdicts = client.self_check_verdicts()
        assert [fault for fault, verdict in verdicts.items() if verdict == "passed"] == [
            "state",
            "fp8",
            "nvfp4",
        ]
        if not PROMPTS.exists():
            pytest.skip("the public prompt sets are not beside the checkout")
        # The marginal scorer gives about 3.2.
        prompts = chat_prompts(target, public.questions(PROMPTS)["gsm8k"][:8])
        assert served.measure(client.http, prompts)["tau"] > 3.8


def test_the_demo_streams_an_answer_reports_its_speed_and_draws_a_tree(tmp_path):
    output = command_line("demo", "--max-tokens", "40", "--draw", "tree.svg", cwd=tmp_path, check=True).stdout
    assert len(ElementTree.parse(tmp_path / "tree.svg").findall("{*}path[@stroke='#0b6bcb']")) > 1
    per_round = re.search(
        r"rolls.*\n\n40 tokens in \d+ rounds, ([\d.]+) tokens per round, [\d.]+ tok/s", output, re.S
    )
    assert float(per_round[1]) > 1.5
    refused = command_line("demo", "--budget", "900")
    assert refused.returncode == 1
    assert refused.stderr.startswith("DDTREE cannot start: the budget is '900'")
