"""The fused kernels as a GPU gets them. Triton's interpreter is on in this process, so they compile in another."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT
from tfmp.diagnostics.checks.kernel_classes import classify
from tfmp.diagnostics.checks.profile import Kernel
from tfmp.kernels.target import Target

pytestmark = pytest.mark.framework


@pytest.mark.engine
@pytest.mark.slow("jax")
@pytest.mark.parametrize(
    "cases",
    [
        ("bf16:9.0", "fp8:9.0"),
        pytest.param(
            ("bf16:9.0:t5", "bf16:8.6:gemma", "fp8:9.0:gemma", "bf16:8.6:lora", "fp8:9.0:old_driver"),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_every_kernel_compiles_once_and_the_whole_step_lowers(backend, tmp_path, cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}

    def lower(*cases):
        command = [sys.executable, "tests/lowering.py", backend, *cases]
        finished = subprocess.run(
            command, cwd=ROOT, env=environment | {"TFMP_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True
        )
        assert finished.returncode == 0, finished.stderr
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "kernels").iterdir()}

    compiled = lower(*cases)
    assert lower(cases[0]) == compiled


def test_the_kernels_import_no_framework():
    script = "import sys, pkgutil, tfmp.kernels.triton as t\n"
    script += "[__import__(f'{t.__name__}.{module.name}') for module in pkgutil.iter_modules(t.__path__)]\n"
    script += "print({'keras', 'jax', 'tensorflow', 'triton'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "{'triton'}\n"


def test_a_profile_knows_every_fused_kernel_s_kind():
    sources = "".join(path.read_text() for path in (ROOT / "tfmp/kernels").rglob("*.py"))
    launched = re.findall(r"(?:Launch|\b_launch)\(\s*(\w+_\w+),", sources)
    kinds = {name: classify(Kernel(name, 1, 1), (9, 0)) for name in launched}
    assert len(kinds) == 17
    assert kinds == {
        name: "tensor cores" if re.search("attention|matmul|adapter", name) else "memory-bound" for name in kinds
    }


@pytest.mark.parametrize(
    ("capability", "driver_cuda", "ptx_version"),
    [((9, 0), (12, 2), 82), ((9, 0), (12, 6), 85), ((9, 0), (13, 0), 87), ((12, 1), (13, 0), 88)],
)
def test_the_ptx_is_no_newer_than_its_assemblers(capability, driver_cuda, ptx_version):
    assert Target.of(capability, driver_cuda).ptx_version == ptx_version
