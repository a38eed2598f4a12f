import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ddtree_patches import cpu, hooks
from ddtree_patches.cpu.helpers import _murmur3
from ddtree_patches.cpu.linear import pack_weights
from sglang_ddtree.errors import RefusedError


def python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_a_hook_that_does_not_install_stops_the_server():
    with (
        mock.patch.dict(HookRegistry._hooks),
        pytest.raises(RefusedError, match=r"sglang\.srt\.gone did not install"),
    ):
        hooks.apply({"sglang.srt.gone": (HookType.AFTER, print)})


def test_another_sglang_release_is_refused(tiny, drafter):
    result = python(f"""
import importlib.metadata as metadata, runpy, sys
real = metadata.version
metadata.version = lambda name: "1.1.0" if name == "sglang" else real(name)
sys.argv[1:] = "--model-path {tiny("dense")[0]} --device cpu --speculative-algorithm DDTREE".split()
runpy.run_module("sglang.launch_server", run_name="__main__")
""")
    assert "DDTREE cannot start: SGLang 1.1.0 is not supported. Install sglang==1.0.1 or" in result.stderr


def test_with_a_gpu_the_plugin_only_adds_its_flags_and_name():
    result = python("""
import sys
from tests.support.pretend_gpu import runtime
runtime.install()
from sglang.srt.plugins import HookRegistry, load_plugins
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
load_plugins()
print(SpeculativeAlgorithm.from_string("DDTREE").name, *HookRegistry._patched)
print(*(name for name in sys.modules if name.startswith(("sglang_ddtree.host", "ddtree_patches.cpu."))))
""")
    assert result.stdout.split() == ["DDTREE", "sglang.srt.server_args.ServerArgs.add_cli_args"], (
        result.stderr
    )


def test_the_cpu_platform_yields_to_sglangs_own(monkeypatch):
    assert bool(cpu.activate()) != torch.cuda.is_available()
    monkeypatch.setenv("SGLANG_USE_CPU_ENGINE", "1")
    assert cpu.activate() is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the CPU platform")
def test_the_cpu_platform_needs_no_compiled_kernel_on_arm():
    result = python("""
from sglang.srt.plugins import load_plugins
load_plugins()
from sglang.srt.distributed import bootstrap
bootstrap._is_cpu_arm64 = True
bootstrap._init_cpu_threads_env(local_omp_cpuid=None)
""")
    assert result.returncode == 0, result.stderr


def test_seeds_hash_on_the_cpu_as_in_sglangs_kernel(device):
    from sglang.kernels.ops.sampling.murmur_hash import murmur_hash32_kernel

    inputs = (
        torch.tensor([5, 2**40 + 3]).to(torch.uint64),
        torch.tensor([0, 70000]),
        torch.arange(9),
    )
    expected = torch.empty(2, 9, dtype=torch.uint32, device=device)
    murmur_hash32_kernel[2, 1](*(x.to(device) for x in inputs), expected, 2, 9, BLOCK_SIZE=16)
    assert _murmur3(*inputs).tolist() == expected.tolist()


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bf16 here")
def test_packed_weights_follow_a_weight_update():
    layer = torch.nn.Linear(32, 16, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    layer.quant_method = type("UnquantizedLinearMethod", (), {})()
    model = SimpleNamespace(modules=layer.modules, load_weights=layer.weight.data.copy_)
    pack_weights(model)
    model.load_weights(torch.randn(16, 32))
    inputs = torch.randn(3, 32).bfloat16()
    torch.testing.assert_close(layer.quant_method.apply(layer, inputs), layer(inputs))
