"""Compares each fused kernel with its reference on this GPU before a run relies on it, and remembers the outcome."""

import functools
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import tfmp.kernels
from tfmp.config import Config
from tfmp.data.tokenizer import Vocabulary
from tfmp.engines import Runtime, open_engine
from tfmp.engines.choosing import visible_capabilities
from tfmp.engines.opening import load_framework, package_versions
from tfmp.engines.remedies import explaining_no_gpu
from tfmp.errors import CrashError
from tfmp.files import cache_root, digest_of, file_sha256, write_atomically
from tfmp.hardware.nvml import GpuQuery
from tfmp.logs import log
from tfmp.models.blocks import layer_sizes
from tfmp.processes.background import in_background
from tfmp.processes.gpu_lock import MemoryShare
from tfmp.processes.side_by_side import SideBySide
from tfmp.training.kernel_choice import FP8_CASTS, KernelChoice, choose_kernels, rows_compared, with_heads_compared

_MEMORY = 3 * 2**29
_BYTES_A_SCORE = 40  # for the reference's attention, over both rows of its case
_BYTES_A_VALUE = 16  # it and its gradient, in float32 and in 16 bits, with some to spare


def verified_kernels(config: Config, runtime: Runtime, vocabulary: Vocabulary, processes: SideBySide) -> KernelChoice:
    data = config.data.model_copy(update={"vocab_size": vocabulary.target_size})  # a base model or a file may set it
    config = config.model_copy(update={"data": data})
    return _verified(choose_kernels(config, runtime, processes.gpu_query), config, runtime, processes)


def verified_fp8_casts(config: Config, runtime: Runtime, processes: SideBySide) -> KernelChoice:
    """The only kernels that a user's own model gets. They are compared at the default model's sizes."""
    if runtime.precision != "fp8":
        return KernelChoice(reasons={"all": "the model's layers are its own"})
    choice = replace(choose_kernels(config, runtime, processes.gpu_query), fused=(FP8_CASTS,), multiprocessors=None)
    return _verified(choice, config, runtime, processes)


def _verified(choice: KernelChoice, config: Config, runtime: Runtime, processes: SideBySide) -> KernelChoice:
    if not choice.fused:
        return choice
    memo = cache_root() / "kernels" / f"agreed-{kernel_fingerprint(config, runtime, processes.gpu_query)}.json"
    with suppress(OSError, ValueError, TypeError):
        if set(choice.fused) <= set(json.loads(memo.read_text())):
            return choice
    log.info(f"Comparing the fused {runtime.precision} kernels with their reference on this GPU")
    width = config.data.max_length
    scores = with_heads_compared(config.model, width).heads * width**2 * ("attention" in choice.fused)
    block = max((block for layer in layer_sizes(config.model).values() for block in layer), key=lambda x: x.weights)
    values = block.weights + block.saved * width * rows_compared(width)
    memory = _MEMORY + max(_BYTES_A_SCORE * scores, _BYTES_A_VALUE * values)

    def compare(operations: tuple[str, ...]) -> dict[str, str]:
        try:
            return processes.run("the kernels' comparison", memory, find_faults, config, runtime, choice, operations)
        except (CrashError, RuntimeError) as error:
            log.warning(str(error))
            return dict.fromkeys(operations, "comparing the fused ones on this GPU crashed")

    is_roomy = processes.fit_together(*[memory] * (len(choice.fused) + 1))  # and one more, for the other work
    groups = [(operation,) for operation in choice.fused] if is_roomy else [choice.fused]
    faults: dict[str, str] = {}
    for comparison in [in_background(functools.partial(compare, group)) for group in groups]:
        faults |= comparison.result()
    if not faults:  # a fault may pass, with a fuller disk or a busier GPU, so it is looked for again
        write_atomically(memo, json.dumps(choice.fused))
    verified = choice.without(faults)
    if faults:
        log.warning(f"Not every kernel that could be fused is, so the step is slower: {next(iter(faults.values()))}.")
    return verified


def find_faults(
    config: Config, runtime: Runtime, choice: KernelChoice, operations: Sequence[str], memory_share: MemoryShare
) -> dict[str, str]:
    """Why each operation that cannot be trusted cannot. Meant for a child process, as a bad kernel can crash one."""
    load_framework(runtime.backend)
    with memory_share.compiling():
        with explaining_no_gpu(runtime):
            engine = open_engine(replace(memory_share.limit(runtime), replicas=1, xla=True, tf32=True))
        from tfmp.diagnostics.checks.kernel_cases import faults_of  # imports Keras, so after the engine

        return faults_of(engine, config, choice.build(), operations)


def kernel_fingerprint(config: Config, runtime: Runtime, gpu_query: GpuQuery) -> str:
    """Everything that decides whether the fused kernels work, but the batch's size."""
    sources = sorted(Path(tfmp.kernels.__file__).parent.rglob("*.py"))
    return digest_of(
        {
            "sizes": [config.model.model_dump(mode="json"), config.data.max_length, config.data.vocab_size],
            "loss": [config.train.label_smoothing, config.train.rdrop_weight, config.train.fp8_output_layer],
            "lora": config.train.lora and config.train.lora.rank,
            "runtime": [runtime.backend, runtime.precision, runtime.replicas == 1],
            "hardware": [
                gpu_query.driver,
                [gpu.name for gpu in gpu_query.gpus[:1]],
                visible_capabilities(gpu_query)[:1],
            ],
            "versions": [[file_sha256(path) for path in sources], package_versions()],
        }
    )
