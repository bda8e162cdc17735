"""The JAX engine: its devices, settings and profiler."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import keras

from tfmp.engines.base import QUICK_TO_COMPILE, CompilerOptions, Engine, Program, State, Tensor, Trainer
from tfmp.engines.facts import FrameworkFacts, Gpu, Inspection, KernelRun
from tfmp.engines.jax.inspection import inspect_function
from tfmp.engines.jax.trainer import JaxTrainer
from tfmp.engines.runtime import Peers, Runtime
from tfmp.errors import HardwareError
from tfmp.files import cache_root
from tfmp.hardware.nvml import query_gpus

_MEMORY_SHARE = 0.9
_LIBRARY_PACKAGES = {
    "CUDA": ("nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12"),
    "cuDNN": ("nvidia-cudnn-cu13", "nvidia-cudnn-cu12"),
}


def _join(peers: Peers) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    jax.distributed.initialize(
        peers.addresses[0],
        len(peers.addresses),
        peers.index,
        cluster_detection_method="deactivate",  # detection asks cloud metadata services
        heartbeat_timeout_seconds=peers.patience_seconds,
    )


def _limit_memory(runtime: Runtime) -> None:
    """JAX takes its limit as a share of the whole GPU, however much of that others hold."""
    name = "XLA_CLIENT_MEM_FRACTION" if "XLA_CLIENT_MEM_FRACTION" in os.environ else "XLA_PYTHON_CLIENT_MEM_FRACTION"
    gpus = [(gpu.memory, gpu.memory_used or 0) for gpu in query_gpus().gpus[: runtime.replicas] if gpu.memory]
    limits = [(runtime.memory_limit or _MEMORY_SHARE * (total - used)) / total for total, used in gpus]
    share = min(limits, default=_MEMORY_SHARE)
    os.environ[name] = str(
        min(share, float(os.environ.get(name) or 1)) if runtime.memory_limit else os.environ.get(name, share)
    )


class JaxEngine(Engine):
    def __init__(self, runtime: Runtime, configure: bool) -> None:
        super().__init__(runtime)
        if configure:
            self._configure()
        if runtime.peers:
            _join(runtime.peers)
        try:
            self._available = jax.local_devices(backend="cuda" if runtime.device == "gpu" else "cpu")
        except Exception as error:  # a plugin that fails to load may raise anything
            raise HardwareError(f"JAX cannot use a {runtime.device.upper()}: {error}") from error
        if len(self._available) < runtime.replicas:
            raise HardwareError(
                f"JAX has {len(self._available)} {runtime.device.upper()}(s), not {runtime.replicas}. Lower --num_gpus."
            )
        self.devices = self._available[: runtime.replicas]

    def _configure(self) -> None:
        runtime = self.runtime
        self.set_tf32(runtime.tf32)
        if runtime.device == "cpu":
            jax.config.update("jax_platforms", "cpu")
            with suppress(RuntimeError):  # already started; the count is checked above
                jax.config.update("jax_num_cpu_devices", runtime.replicas)
            return
        if runtime.shares_gpu:
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        _limit_memory(runtime)
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, range(runtime.replicas))))
        if not jax.config.jax_compilation_cache_dir:
            jax.config.update("jax_compilation_cache_dir", str(cache_root() / "jax"))

    def describe(self) -> FrameworkFacts:
        versions = {"JAX": jax.__version__, "Keras": keras.__version__}
        if self.runtime.device == "cpu":
            return FrameworkFacts(versions)
        for library, packages in _LIBRARY_PACKAGES.items():
            for package in packages:
                with suppress(metadata.PackageNotFoundError):
                    versions.setdefault(library, metadata.version(package))
        capabilities = [tuple(map(int, device.compute_capability.split("."))) for device in self.devices]
        gpus = [Gpu(d.device_kind, (c[0], c[1])) for d, c in zip(self.devices, capabilities, strict=True)]
        return FrameworkFacts(versions, gpus)

    def set_tf32(self, enabled: bool) -> None:
        jax.config.update("jax_default_matmul_precision", None if enabled else "highest")

    def tf32_is_on(self) -> bool:
        return jax.config.jax_default_matmul_precision not in ("highest", "float32", "F32_F32_F32")

    def own_settings(self) -> AbstractContextManager[Any]:
        return jax.default_matmul_precision(None if self.runtime.tf32 else "highest")

    def trainer(self, program: Program, state: State) -> Trainer:
        devices = self.devices
        if self.runtime.peers:  # in the workers' order, as their rows are
            devices = sorted(jax.devices(devices[0].platform), key=lambda device: (device.process_index, device.id))
        return JaxTrainer(devices, program, state, self._for_gpus)

    def _for_gpus(self, options: CompilerOptions) -> CompilerOptions | None:
        if self.runtime.device != "gpu":
            return None
        # Shared tuning waits for every worker, and one may have the program cached, or never compile it.
        return options | {"xla_gpu_shard_autotuning": False} if self.runtime.peers else options

    def put(self, arrays: Any, replica: int = 0) -> Any:
        return jax.device_put(arrays, self.devices[replica])

    def fetch(self, tensors: Any) -> Any:
        # Waiting first raises a failure such as lack of memory; JAX 0.10 aborts if it is met while copying.
        return jax.device_get(jax.block_until_ready(tensors))

    def wait_for(self, tensors: Any) -> None:
        jax.block_until_ready(tensors)

    def compile(
        self,
        function: Callable[..., Any],
        replica: int | None = 0,
        options: CompilerOptions = QUICK_TO_COMPILE,
        identity: Any = None,
    ) -> Callable[..., Any]:
        if replica is None:
            return jax.jit(function)
        device = jax.sharding.SingleDeviceSharding(self.devices[replica])
        return jax.jit(function, out_shardings=device, compiler_options=self._for_gpus(options))

    def prepare(self, compiled: Any, arguments: Sequence[Any]) -> None:
        compiled.lower(*arguments).compile()

    def with_gradients(self, function: Callable[..., Tensor]) -> Callable[..., Any]:
        def both(upstream: Tensor, *inputs: Tensor) -> Any:
            output, pull_back = jax.vjp(function, *inputs)
            return output, list(pull_back(upstream))

        return both

    def trace(self, function: Callable[..., Any], *arrays: Any) -> list[str]:
        jax.eval_shape(function, *arrays)
        return []

    def on_host(self) -> AbstractContextManager[Any]:
        return jax.default_device(jax.local_devices(backend="cpu")[0])

    def name_scope(self, name: str) -> AbstractContextManager[Any]:
        return jax.named_scope(name)

    def keras_step(self, model: Any, batch: Any) -> tuple[Callable[..., Any], Sequence[Any]]:
        groups = (model.trainable_variables, model.non_trainable_variables, model.optimizer.variables)
        # Copies, since `train_on_batch` gives the variables' own arrays away.
        state = tuple([variable.value.copy() for variable in group] for group in (*groups, model.metrics_variables))
        return jax.jit(model.train_step), [state, self.put(batch)]

    def inspect(self, compiled: Callable[..., Any], arguments: Sequence[Any]) -> Inspection:
        return inspect_function(compiled, arguments)

    def optimized_hlo(self, compiled: Any, arguments: Sequence[Any]) -> str:
        return compiled.lower(*arguments).compile().as_text()

    def peak_memory(self) -> int | None:
        return max(self._memory_statistic("peak_bytes_in_use"), default=None)

    def memory_limit(self) -> int | None:
        return min(self._memory_statistic("bytes_limit"), default=None)

    def _memory_statistic(self, name: str) -> list[int]:
        gpus = self.devices if self.runtime.device == "gpu" else []
        return [statistics[name] for gpu in gpus if name in (statistics := gpu.memory_stats() or {})]

    def tracing(self, folder: Path) -> AbstractContextManager[Any]:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # tracing every Python call would make the GPU look idle
        return jax.profiler.trace(folder, profiler_options=options)

    def read_trace(self, file: Path) -> list[KernelRun]:
        return [
            KernelRun(event.name, plane.name.removeprefix("/device:"), event.start_ns, event.duration_ns)
            for plane in jax.profiler.ProfileData.from_file(str(file)).planes
            if plane.name.startswith("/device:GPU:")
            for line in plane.lines
            if line.name.startswith("Stream")
            for event in line.events
        ]

    def is_out_of_memory(self, error: Exception) -> bool:
        text = str(error).lower()
        return isinstance(error, RuntimeError | ValueError) and (
            "resource_exhausted" in text or "out of memory" in text
        )
