"""`python -m sglang.launch_server` on the pretend GPU. A host sync inside a round kills it.

The scheduler's process imports this module again, before anything else.
"""

import os
import runpy

os.environ.update(
    TRITON_INTERPRET="1",
    SGLANG_FORCE_FUSED_OP_BACKEND="torch",
    SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1",
    SGLANG_ENABLE_JIT_DEEPGEMM="0",
    SGLANG_FLASHINFER_WORKSPACE_SIZE=str(1 << 20),
    SGLANG_FLASHINFER_USE_PAGED="1",
    SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND="python",  # tensors made in Rust carry no placement
    SGLANG_MAMBA_CONV_DTYPE="float16",
)

from tests.support.pretend_gpu import runtime

runtime.install()

from tests.support.pretend_gpu import libraries

libraries.install()

from tests.support.pretend_gpu import stock

stock.install()

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
