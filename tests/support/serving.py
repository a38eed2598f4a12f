"""A real server over HTTP, and what its answers are compared with."""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from sglang_ddtree import client
from sglang_ddtree.server import serve

SCRIPT = Path(sys.executable).with_name("sglang-ddtree")


def child_env():
    """Without the Triton interpreter, which only the tests' own process uses; a tiny model needs one core."""
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | {
        "OMP_NUM_THREADS": "1"
    }


class Client:
    def __init__(self, url, folder):
        self.url, self.folder, self.http = url, folder, client.Client(url)

    def post(self, path, **body):
        return self.http.request(path, body)

    def generate(self, prompt, tokens=40, request=None, **sampling):
        """Greedy and past EOS unless `sampling` says otherwise; `request` holds other fields."""
        sampling = dict(temperature=0, max_new_tokens=tokens, ignore_eos=True) | sampling
        body = {"text" if isinstance(prompt, str) else "input_ids": prompt, "sampling_params": sampling}
        body |= request or {}
        return list(self.http.stream(**body))[-1] if body.get("stream") else self.http.generate(**body)

    def generate_all(self, cases):
        """Each case is the keyword arguments of `generate`; eight run at a time."""
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda case: self.generate(**case), cases))

    def flush(self):
        self.http.flush_cache()

    def log(self):
        return (self.folder / "server.log").read_text()

    def rounds(self, answer, rank=0):
        """What the probe saw of the request that gave `answer`."""
        rid = answer["meta_info"]["id"]
        lines = (self.folder / f"rounds{rank}.jsonl").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if rid in line]

    def self_check_verdicts(self):
        return json.loads((self.folder / "self_check.json").read_text())

    @contextlib.contextmanager
    def fault(self, name):
        (self.folder / "fault").write_text(name)
        try:
            yield
        finally:
            self.flush()  # the fault's KV must not serve as a prefix
            (self.folder / "fault").unlink()


@contextlib.contextmanager
def start(scratch, target, flags="", drafter=None, launcher=None, gpu=False, **env):
    """With a drafter, DDTREE under the probe; in fp32 on the CPU unless `gpu`."""
    folder = scratch / uuid.uuid4().hex[:8]
    folder.mkdir(parents=True)
    arguments = ["--model-path", target, "--random-seed", "0"]
    if not gpu:
        arguments += ["--device", "cpu", "--dtype", "float32"]
        # The scheduler then overlaps as it does on a GPU.
        env |= {"CUDA_VISIBLE_DEVICES": "", "SGLANG_DISABLE_OVERLAP_AFTER_PREFILL": "0"}
    if drafter:
        arguments += [
            "--speculative-algorithm",
            "DDTREE",
            "--speculative-draft-model-path",
            drafter,
        ]
    with serve(
        [*arguments, *flags.split()],
        folder / "server.log",
        # The strict check stops the server if a slot is still held when it falls idle.
        env=child_env()
        | {"DDTREE_PROBE": str(folder), "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1"}
        | env,
        timeout_s=600,
        launcher=launcher or ("tests.support.probed_server" if drafter else "sglang.launch_server"),
    ) as url:
        yield Client(url, folder)


def command_line(*words, **options):
    """Runs `sglang-ddtree`."""
    return subprocess.run([SCRIPT, *words], env=child_env(), capture_output=True, text=True, **options)


def random_prompt(length, seed=0, below=12):
    generator = torch.Generator().manual_seed(1000 * seed + length)
    return torch.randint(2, below, (length,), generator=generator).tolist()


@torch.no_grad()
def shortfall(model, prompt, output):
    """The most by which an output token's logit trails the best one in Transformers; 0 if greedy."""
    logits = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].float()
    return float((logits.amax(1) - logits[range(len(output)), output]).max())


def assert_greedy(client, model, prompts, tokens=40, margin=0.0):
    """Sends the prompts at once, with different lengths of output; returns the answers."""
    cases = [dict(prompt=prompt, tokens=tokens + 3 * (i % 4)) for i, prompt in enumerate(prompts)]
    answers = client.generate_all(cases)
    for case, answer in zip(cases, answers, strict=True):
        assert len(answer["output_ids"]) == case["tokens"]
        assert shortfall(model, case["prompt"], answer["output_ids"]) <= margin
    return answers


def assert_same_answer(ours, plain):
    assert ours["output_ids"] == plain["output_ids"]
    assert ours["text"] == plain["text"]
    for field in ("finish_reason", "prompt_tokens", "completion_tokens"):
        assert ours["meta_info"][field] == plain["meta_info"][field]
    for field in ("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs"):
        found, expected = (_numbers(answer["meta_info"].get(field)) for answer in (ours, plain))
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


def _numbers(nested):
    if isinstance(nested, list):
        return [number for item in nested for number in _numbers(item)]
    return [] if nested is None else [max(float(nested), -80.0)]
