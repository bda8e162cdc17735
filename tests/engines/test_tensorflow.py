"""What only the TensorFlow engine has to do."""

import os
import re
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import tensorflow as tf

from tests.steps import make_step, run_step, some_rows, stage
from tfmp.engines.base import QUICK_TO_COMPILE
from tfmp.engines.facts import KernelRun
from tfmp.engines.tensorflow.build import cuda_build
from tfmp.engines.tensorflow.internals import reread_xla_flags
from tfmp.engines.tensorflow.xla_options import compiling_with

pytestmark = pytest.mark.framework


def test_a_step_takes_no_int32_which_would_stay_on_the_host(engine):
    assert {tensor.dtype for tensor in tf.nest.flatten(stage(make_step(engine), some_rows()))} == {tf.float32}


def test_the_build_is_known_though_tensorflow_states_it_only_in_a_header():
    versions, targets = cuda_build()
    assert re.fullmatch(r"\d+\.\d+.*", versions["CUDA"])
    assert versions["cuDNN"][0].isdigit()
    assert {"sm_80", "sm_90", "compute_90"} <= set(targets)


def test_the_step_alone_is_compiled_with_its_options_and_the_user_s_flags_win(make_engine, monkeypatch, tmp_path):
    """XLA dumps the options of each program that are not its defaults."""

    def options_in(folder):
        (dump,) = folder.glob("*.debug_options")
        return sorted(line for line in dump.read_text().splitlines() if line.startswith("xla_gpu"))

    engine = make_engine(xla=True)
    step, quick = make_step(engine), engine.compile(tf.exp)
    step.trainer._takes_options, quick.options = True, QUICK_TO_COMPILE  # as on a GPU
    runs = {
        "step": lambda: run_step(step, some_rows()),
        "quick": lambda: quick(tf.ones(3)),
        "host": lambda: tf.function(tf.sin, jit_compile=True)(tf.ones(3)),
    }
    try:
        for name, run in runs.items():
            theirs = f"--xla_dump_to={tmp_path / name}" + " --xla_gpu_autotune_level=2" * (name == "quick")
            monkeypatch.setenv("XLA_FLAGS", theirs)
            reread_xla_flags()
            run()
            assert os.environ["XLA_FLAGS"] == theirs
    finally:
        monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to= --xla_gpu_autotune_level=4")
        reread_xla_flags()
    no_triton, theirs = "xla_gpu_enable_triton_gemm: false", "xla_gpu_autotune_level: 2"
    assert [options_in(tmp_path / name) for name in runs] == [[no_triton], [theirs, no_triton], [theirs]]


def test_tensorflow_reads_gpu_kernels_from_a_trace(engine, tmp_path):
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    space = xplane_pb2.XSpace()
    for plane_name, line_name in (
        ("/device:GPU:0", "Stream #7"),
        ("/device:GPU:0", "XLA Ops"),
        ("/host:CPU", "Stream"),
    ):
        plane = space.planes.add(name=plane_name)
        plane.event_metadata[1].name = "gemm"
        plane.lines.add(name=line_name, timestamp_ns=10).events.add(metadata_id=1, offset_ps=2000, duration_ps=5000)
    (tmp_path / "a.xplane.pb").write_bytes(space.SerializeToString())
    assert engine.read_trace(tmp_path / "a.xplane.pb") == [KernelRun("gemm", "GPU:0", 12, 5)]


def test_a_program_without_options_waits_until_another_thread_s_are_out_of_force():
    def compile_plainly():
        with compiling_with({}):
            pass

    with ThreadPoolExecutor(1) as pool:
        with compiling_with(QUICK_TO_COMPILE):
            plain = pool.submit(compile_plainly)
            assert wait([plain], 0.2).not_done
        plain.result(30)
