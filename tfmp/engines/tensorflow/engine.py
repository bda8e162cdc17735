"""The TensorFlow engine: its devices, settings and profiler."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tfmp.engines.base import QUICK_TO_COMPILE, CompilerOptions, Engine, Program, State, Tensor, Trainer
from tfmp.engines.facts import FrameworkFacts, Gpu, Inspection, KernelRun
from tfmp.engines.opening import package_versions
from tfmp.engines.runtime import Runtime
from tfmp.engines.tensorflow.build import cuda_build
from tfmp.engines.tensorflow.inspection import inspect_function
from tfmp.engines.tensorflow.internals import trace_planes, uses_xla
from tfmp.engines.tensorflow.lowered import through_cache
from tfmp.engines.tensorflow.program_cache import keep_programs
from tfmp.engines.tensorflow.strategies import mirrored, multi_worker
from tfmp.engines.tensorflow.trainer import TensorFlowTrainer
from tfmp.engines.tensorflow.xla_options import compiling_with
from tfmp.errors import HardwareError
from tfmp.hardware.nvml import query_gpus


class _Compiled:
    """A function whose compiler options are in force whenever it meets new shapes."""

    def __init__(self, placed: Any, inner: Any, options: CompilerOptions) -> None:
        self.placed, self.inner, self.options = placed, inner, options
        self._shapes: set[Any] = set()

    def __call__(self, *arguments: Any) -> Any:
        if not self.options:
            return self.placed(*arguments)
        shapes = tuple(tuple(getattr(leaf, "shape", ())) for leaf in tf.nest.flatten(arguments))
        with nullcontext() if shapes in self._shapes else compiling_with(self.options):
            result = self.placed(*arguments)
        self._shapes.add(shapes)
        return result


class TensorFlowEngine(Engine):
    program_folder: Path | None = None  # where compiled programs are kept

    def __init__(self, runtime: Runtime, configure: bool) -> None:
        super().__init__(runtime)
        if configure:
            self._configure()
        kind = runtime.device.upper()
        self._across_machines, own = None, ""
        if runtime.peers:
            gpus = len(tf.config.get_visible_devices("GPU"))
            self._across_machines, own = multi_worker(runtime.peers, gpus), f"/task:{runtime.peers.index}/"
        available = [device.name for device in tf.config.list_logical_devices(kind) if own in device.name]
        if not available:
            is_cuda_build = tf.test.is_built_with_cuda()
            raise HardwareError(f"TensorFlow sees no GPU{'' if is_cuda_build else ': it is a CPU-only build'}.")
        if len(available) < runtime.replicas:
            raise HardwareError(f"TensorFlow has {len(available)} {kind}(s), not {runtime.replicas}. Lower --num_gpus.")
        self.devices = available[: runtime.replicas]
        if configure and runtime.trains_with_xla:
            # XLA announces its first compilation whatever the log level; this is where that is hidden.
            with tf.device(self.devices[0]):
                tf.function(tf.negative, jit_compile=True, autograph=False)(tf.zeros(1))

    def _configure(self) -> None:
        runtime = self.runtime
        if runtime.keeps_programs and runtime.device == "gpu":
            gpu_query = query_gpus()
            self.program_folder = keep_programs(
                [package_versions(), tf.__git_version__, gpu_query.driver, [gpu.name for gpu in gpu_query.gpus]]
            )
        self.set_tf32(runtime.tf32)
        tf.config.set_soft_device_placement(runtime.soft_placement)
        if runtime.shares_gpu:
            os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        gpus = tf.config.list_physical_devices("GPU")[: runtime.replicas] if runtime.device == "gpu" else []
        with suppress(RuntimeError):  # already started; the count is checked above
            tf.config.set_visible_devices(gpus, "GPU")
            if runtime.device == "cpu":
                logical = [tf.config.LogicalDeviceConfiguration()] * runtime.replicas
                tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
            elif runtime.memory_limit:
                limited = tf.config.LogicalDeviceConfiguration(memory_limit=runtime.memory_limit // 2**20)
                for gpu in gpus:
                    tf.config.set_logical_device_configuration(gpu, [limited])

    def describe(self) -> FrameworkFacts:
        versions = {"TensorFlow": tf.__version__, "Keras": keras.__version__}
        if self.runtime.device == "cpu":
            return FrameworkFacts(versions)
        libraries, built_for = cuda_build()
        details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
        gpus = [Gpu(gpu.get("device_name", "unknown GPU"), gpu.get("compute_capability")) for gpu in details]
        return FrameworkFacts(versions | libraries, gpus[: len(self.devices)], built_for)

    def set_tf32(self, enabled: bool) -> None:
        tf.config.experimental.enable_tensor_float_32_execution(enabled)

    def tf32_is_on(self) -> bool:
        return tf.config.experimental.tensor_float_32_execution_enabled()

    @contextmanager
    def own_settings(self) -> Iterator[None]:
        theirs = self.tf32_is_on()
        if theirs == self.runtime.tf32:
            yield
            return
        self.set_tf32(self.runtime.tf32)
        try:
            yield
        finally:
            self.set_tf32(theirs)

    def trainer(self, program: Program, state: State) -> Trainer:
        strategy = self._across_machines or (mirrored(tuple(self.devices)) if len(self.devices) > 1 else None)
        return TensorFlowTrainer(self.devices, strategy, self.runtime.trains_with_xla, program, state)

    def put(self, arrays: Any, replica: int = 0) -> Any:
        with tf.device(self.devices[replica]):
            return tf.nest.map_structure(lambda leaf: None if leaf is None else tf.identity(leaf), arrays)

    def fetch(self, tensors: Any) -> Any:
        return tf.nest.map_structure(lambda leaf: leaf.numpy() if tf.is_tensor(leaf) else leaf, tensors)

    def wait_for(self, tensors: Any) -> None:
        tf.test.experimental.sync_devices()

    def compile(
        self,
        function: Callable[..., Any],
        replica: int | None = 0,
        options: CompilerOptions = QUICK_TO_COMPILE,
        identity: Any = None,
    ) -> Callable[..., Any]:
        if replica is None:
            inner = function if isinstance(function, tf.types.experimental.GenericFunction) else tf.function(function)
        elif identity and self.program_folder and self.runtime.xla:
            inner = through_cache(function, identity, self.program_folder, self.devices[replica])
        else:
            inner = tf.function(function, jit_compile=self.runtime.xla, autograph=False)

        def on_device(*arguments: Any) -> Any:
            # Around the call, since inside XLA it is ignored.
            with nullcontext() if replica is None else tf.device(self.devices[replica]):
                return inner(*arguments)

        options = options if replica is not None and self.runtime.device == "gpu" else {}
        return _Compiled(tf.function(on_device, autograph=False), inner, options)

    @property
    def compiles_each_shape(self) -> bool:
        return self.runtime.xla

    def compile_for_any_size(
        self, function: Callable[..., Any], options: CompilerOptions = QUICK_TO_COMPILE, identity: Any = None
    ) -> Callable[..., Any]:
        if self.compiles_each_shape:
            return self.compile(function, 0, options, identity)
        traced: list[Any] = []

        def on_device(*arguments: Any) -> Any:
            with tf.device(self.devices[0]):
                return function(*arguments)

        def call(fixed: Any, *others: Any) -> Any:
            if not traced:
                of_any_size = tf.nest.map_structure(lambda x: tf.TensorSpec([None] * len(x.shape), x.dtype), others)
                traced.append(tf.function(on_device, autograph=False).get_concrete_function(fixed, *of_any_size))
            return traced[0](fixed, *others)

        return call

    def prepare(self, compiled: Callable[..., Any], arguments: Sequence[Any]) -> None:
        if isinstance(compiled, _Compiled):
            compiled.placed.get_concrete_function(*arguments)

    def load_side_by_side(self, compiled: Any, calls: Sequence[Any]) -> None:
        with compiling_with(compiled.options), ThreadPoolExecutor(len(calls), "tfmp-loading") as pool:
            for arguments in calls:
                self.prepare(compiled, arguments)
                pool.submit(compiled.placed, *arguments)

    def with_gradients(self, function: Callable[..., Tensor]) -> Callable[..., Any]:
        def both(upstream: Tensor, *inputs: Tensor) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                output = function(*inputs)
            return output, tape.gradient(output, list(inputs), upstream)

        return both

    def trace(self, function: Callable[..., Any], *arrays: Any) -> list[str]:
        specs = tf.nest.map_structure(lambda array: tf.TensorSpec(array.shape, array.dtype), arrays)
        traced = tf.function(function, autograph=False).get_concrete_function(*specs)
        return [variable.name for variable in traced.variables]

    def on_host(self) -> AbstractContextManager[Any]:
        return tf.device("CPU:0")

    def name_scope(self, name: str) -> AbstractContextManager[Any]:
        return tf.name_scope(name)

    def keras_step(self, model: Any, batch: Any) -> tuple[Callable[..., Any], Sequence[Any]]:
        step = tf.function(model.train_step, jit_compile=bool(model.jit_compile), autograph=False)
        return self.compile(step, replica=None), [self.put(batch)]

    def inspect(self, compiled: Any, arguments: Sequence[Any]) -> Inspection:
        with compiling_with(compiled.options):
            return inspect_function(compiled.placed, arguments)

    def optimized_hlo(self, compiled: Any, arguments: Sequence[Any]) -> str:
        if not uses_xla(compiled.inner):
            return ""
        with tf.device(self.devices[0]), compiling_with(compiled.options):
            return compiled.inner.experimental_get_compiler_ir(*arguments)("optimized_hlo")

    def peak_memory(self) -> int | None:
        if self.runtime.device == "cpu":
            return None
        return max(tf.config.experimental.get_memory_info(device)["peak"] for device in self.devices)

    def memory_limit(self) -> int | None:
        return None

    def tracing(self, folder: Path) -> AbstractContextManager[Any]:
        return tf.profiler.experimental.Profile(str(folder))

    def read_trace(self, file: Path) -> list[KernelRun]:
        return [
            KernelRun(
                plane.event_metadata[event.metadata_id].name,
                plane.name.removeprefix("/device:"),
                line.timestamp_ns + event.offset_ps / 1000,
                event.duration_ps / 1000,
            )
            for plane in trace_planes(file)
            if plane.name.startswith("/device:GPU:")
            for line in plane.lines
            if line.name.startswith("Stream")
            for event in line.events
        ]

    def is_out_of_memory(self, error: Exception) -> bool:
        # A failed copy to a full GPU comes as an internal error with this text.
        is_failed_copy = isinstance(error, tf.errors.InternalError) and "tensor is not initialized" in str(error)
        return isinstance(error, tf.errors.ResourceExhaustedError) or is_failed_copy
