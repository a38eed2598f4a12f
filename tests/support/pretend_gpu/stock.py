"""What the pretend GPU changes in SGLang, and how it watches a round."""

import contextlib
import pkgutil

from sglang.srt.plugins.hook_registry import HookType

from ddtree_kernels import attention
from ddtree_patches import hooks
from ddtree_patches.cpu.gdn import TorchGDN
from tests.support.pretend_gpu.device import forbid_syncs
from tests.support.pretend_gpu.graphs import Counter
from tests.support.watched_server import watch_rounds


def _gdn_prefill(backend, forward_batch, **inputs):
    """The interpreter cannot run SGLang's chunked kernels. A verify pass must never get here."""
    assert not forward_batch.forward_mode.is_target_verify()
    twin = TorchGDN(backend._model_runner)
    twin.init_forward_metadata(forward_batch)
    return twin.forward_extend(**inputs)


_GDN = "sglang.srt.layers.attention.linear.gdn_backend.GDNAttnBackend."
_REPLACED = {
    "sglang.kernels.ops.sampling.argmax_jit.argmax": lambda logits, **_: logits.argmax(-1),
    _GDN + "forward_extend": _gdn_prefill,
    _GDN + "supports_prefill_graph_extend": lambda backend: False,
    "sglang.srt.layers.attention.linear.gdn_backend.prewarm_gdn_prefill_kernels": lambda *a, **k: None,
}


def _exists(name):
    try:
        return pkgutil.resolve_name(name) is not None
    except AttributeError:
        return False


@contextlib.contextmanager
def _counted_without_syncs(where):
    with forbid_syncs(where), Counter() as counter:
        yield
    print(f"{len(counter.launches)} launches ({' '.join(counter.launches)})", end=", ")


def install():
    watch_rounds(_counted_without_syncs)
    from sglang_ddtree import costs, widths

    attention._PROGRAMS = 8  # the interpreter runs programs one after another
    # Two widths, timed briefly. The wider one does not fit a full batch.
    widths._AUTO["cuda"], widths._ROWS, costs._PASSES = (6, 12), 12, range(1, 2)
    costs._LONG_CONTEXT["cuda"] = 70
    # The previous release lacks some of these.
    hooks.apply({name: (HookType.REPLACE, new) for name, new in _REPLACED.items() if _exists(name)})
