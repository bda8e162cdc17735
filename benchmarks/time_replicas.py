#!/usr/bin/env python3
"""Measures on one GPU what training on several adds to a step.

overhead: TensorFlow's step under a strategy of one replica, which has no bytes to move, against the plain step.
workers:  two workers that NCCL takes for two hosts. It gives the share of the gradients whose all-reduce is scheduled
          before the backward pass ends, how far the host runs ahead, and how busy the GPU is.
"""

import argparse
import functools
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfmp.config import load_config
from tfmp.data.stream import Cursor
from tfmp.diagnostics.benchmarks.subject import Step
from tfmp.diagnostics.benchmarks.workload import Workload, workload_without_downloads
from tfmp.distributed.membership import Address, Membership
from tfmp.distributed.process_group import ProcessGroup
from tfmp.distributed.supervisor import run_as_worker
from tfmp.engines import open_engine
from tfmp.engines.base import Engine
from tfmp.engines.choosing import choose_runtime
from tfmp.engines.runtime import Peers
from tfmp.hardware.monitor import GpuMonitor
from tfmp.hardware.nvml import query_gpus
from tfmp.training.kernel_choice import choose_kernels

WINDOWS, TRACED_STEPS = 5, 3
_START = re.compile(r" = \(*(f32|bf16|f16)\[(\d+)\].* (?:all-reduce|async)-start\(")
_MATMUL = re.compile(r'custom_call_target="__cublas|"kind":"__triton\w*gemm')


def early_share(hlo: str) -> tuple[float, int]:
    """The share of the summed bytes that start before the backward pass's last matmul, and how many sums there are."""
    early = waiting = count = 0
    for line in hlo[hlo.index("\nENTRY") :].splitlines():
        if start := _START.search(line):
            waiting, count = waiting + int(start[2]) * (4 if start[1] == "f32" else 2), count + 1
        elif _MATMUL.search(line):
            early, waiting = early + waiting, 0
        elif re.search(r" (?:all-reduce|async)-done\(", line):
            break
    return early / max(1, early + waiting), count


def time_window(engine: Engine, queue: Any, batches: list[Any]) -> tuple[float, float, list[Any]]:
    """The seconds a step until all are queued and until all are done, and their metrics."""
    began = time.perf_counter()
    metrics = [queue(batch) for batch in batches]
    queued = time.perf_counter() - began
    engine.fetch(metrics[-1])
    return queued / len(batches), (time.perf_counter() - began) / len(batches), engine.fetch(metrics)


def overhead(workload: Workload, steps: int) -> None:
    engine: Any = open_engine(workload.runtime)
    from tfmp.engines.tensorflow.strategies import mirrored
    from tfmp.engines.tensorflow.trainer import TensorFlowTrainer
    from tfmp.training.step import TrainingStep

    step = TrainingStep(engine, workload.task(workload.dataset()))
    strategy, state = mirrored(tuple(engine.devices)), step.program.initial_state()
    trainers = {
        "plain": step.trainer,
        "strategy": TensorFlowTrainer(engine.devices, strategy, True, step.program, state),
    }
    stream = step.staged_batches(Cursor(), range(1, 2**31))
    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in trainers}
    for _ in range(1 + WINDOWS):  # in turns, as the GPU's clock drifts; the first compiles
        batches = [next(stream).on_device for _ in range(steps)]
        for name, trainer in trainers.items():
            seconds[name].append(time_window(engine, trainer.step, batches)[:2])
    medians = {name: statistics.median(done for _, done in windows[1:]) for name, windows in seconds.items()}
    for name, (_, *windows) in seconds.items():
        queued, done = (sorted(1000 * each for each in kind) for kind in zip(*windows, strict=True))
        print(
            f"{name:9} {1000 * medians[name]:.2f} ms a step ({done[0]:.2f} to {done[-1]:.2f}), "
            f"{medians[name] / medians['plain'] - 1:+.1%}; queued in {statistics.median(queued):.2f}"
        )


def as_worker(workload: Workload, options: argparse.Namespace, process_group: ProcessGroup) -> None:
    os.environ.update(NCCL_HOSTID=f"worker{process_group.index}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    engine = open_engine(
        replace(
            workload.runtime, peers=Peers(process_group.server_addresses(), process_group.index, 600), shares_gpu=True
        )
    )
    step = replace(workload, shape=replace(workload.shape, replicas=process_group.size)).start(engine)
    (first,) = step.take(1)
    time_window(engine, step.queue, [first, *step.take(2)])
    batches = step.take(options.steps)
    process_group.wait_for_all()
    with closing(GpuMonitor(query_gpus(), 1)) as monitor:
        queued, done, metrics = time_window(engine, step.queue, batches)
        busy = [gpu.utilization or 0 for gpu in monitor.read() or ()]
    traced = traced_share(engine, step, process_group)
    alone = step.time_all_reduce() or 0
    if process_group.is_chief:
        waited, ahead = statistics.fmean(vector[-1] for vector in metrics), (1 - queued / done) * len(batches)
        print(f"A step takes {done:.3f} s, and waits {waited:.3f} s for the sum, which alone takes {alone:.3f} s")
        print(f"The host had queued the last of {len(batches)} steps {ahead:.1f} steps before the end")
        print(f"Busy: {max(busy, default=0):.1%} by NVML; this worker has a kernel on the GPU {traced:.1%} of the time")
        hlo = step.optimized_hlo(first)
        if options.hlo:
            options.hlo.write_text(hlo)
        print("{:.1%} of the bytes, of {} all-reduces, start before the backward pass ends".format(*early_share(hlo)))
        sys.stdout.flush()
    process_group.wait_for_all()


def traced_share(engine: Engine, step: Step, process_group: ProcessGroup) -> float:
    batches = step.take(TRACED_STEPS)
    with tempfile.TemporaryDirectory() as folder:
        with engine.tracing(Path(folder)):
            process_group.wait_for_all()
            time_window(engine, step.queue, batches)
        kernels = engine.read_trace(next(Path(folder).rglob("*.xplane.pb")))
    spans = sorted((kernel.start_ns, kernel.start_ns + kernel.duration_ns) for kernel in kernels)
    covered, reached = 0.0, 0.0
    for start, stop in spans:
        covered, reached = covered + max(0.0, stop - max(start, reached)), max(reached, stop)
    return covered / (reached - spans[0][0]) if spans else 0.0


def run_worker(member: Membership, folder: str, work: Any) -> None:
    ending = run_as_worker(member, Path(folder), 600, work)
    sys.exit(ending.message or None)


def two_workers(workload: Workload, options: argparse.Namespace) -> None:
    work, fork = functools.partial(as_worker, workload, options), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        members = [Membership(Address("127.0.0.1", options.port), 2, index, "this script") for index in range(2)]
        processes = [fork.Process(target=run_worker, args=(member, folder, work)) for member in members]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    sys.exit(processes[0].exitcode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("overhead", "workers"))
    parser.add_argument("--config", nargs="+", default=["transformer_big.yml", "reference_workload.yml"])
    parser.add_argument("--set", action="append", default=[], help="as for tfmp train; backend=jax picks that engine")
    parser.add_argument("--steps", type=int, default=20, help="in a timed window")
    parser.add_argument("--port", type=int, default=29500)
    parser.add_argument("--hlo", type=Path, help="with workers, write the scheduled step to this file")
    options = parser.parse_args()
    config, gpu_query = load_config(options.config, [*options.set, "device=gpu"]), query_gpus()
    runtime, _ = choose_runtime(config, True, gpu_query)
    workload, _ = workload_without_downloads(config, runtime)
    workload = replace(workload, kernels=choose_kernels(config, runtime, gpu_query))
    print(
        f"{runtime.backend}, {runtime.precision}, {workload.shape.describe()}; kernels {workload.kernels}", flush=True
    )
    if options.what == "overhead":
        overhead(workload, options.steps)
    else:
        two_workers(workload, options)


if __name__ == "__main__":
    main()
