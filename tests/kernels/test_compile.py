import json
import subprocess
import sys

import pytest

from tests.support.serving import child_env

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_kernels_compile_within_registers_and_shared_memory(architecture):
    command = [sys.executable, "-m", "tests.support.ahead_of_time", str(architecture)]
    kernels = json.loads(subprocess.run(command, env=child_env(), stdout=subprocess.PIPE, check=True).stdout)
    assert len({name.split()[-2] for name in kernels}) == 17
    limit = SHARED_KIB[architecture] * 1024
    assert {name: use for name, use in kernels.items() if use["spilled"] or use["shared"] > limit} == {}
