"""With the cuDNN that is really installed and a made-up V100: `build` fails, and its remedy mends that.

Usage: python tests/acceptance/check_v100_remedy.py BACKEND   (it changes that Python's environment)
"""

import shlex
import subprocess
import sys

from tfmp.api.check import library_faults
from tfmp.engines import Runtime
from tfmp.hardware.cudnn import installed_cudnn
from tfmp.hardware.nvml import GpuInfo, GpuQuery

runtime, gpu_query = Runtime(sys.argv[1], "gpu"), GpuQuery([GpuInfo(0, "", "V100", (7, 0))], driver_cuda="12.5")
(verdict,) = library_faults(runtime, gpu_query)
print(f"{verdict.status}: {verdict.detail}. {verdict.remedy}", flush=True)
subprocess.run([*shlex.split(verdict.remedy.split("`")[1]), "--quiet"], check=True)
subprocess.run([sys.executable, "-m", "pip", "check"], check=True)
assert not library_faults(runtime, gpu_query)
print("Mended, with cuDNN", installed_cudnn(runtime.backend).release)
