"""What is in force for a run, once every `auto` has been decided."""

from dataclasses import dataclass, replace

ENGINE_NAMES = {"tensorflow": "TensorFlow", "jax": "JAX"}


@dataclass(frozen=True)
class Peers:
    """The processes, one a machine, that train one model."""

    addresses: tuple[str, ...]  # HOST:PORT for each one's server
    index: int
    patience_seconds: int  # before the framework itself gives up on one


@dataclass(frozen=True)
class Runtime:
    backend: str
    device: str = "cpu"  # or gpu
    replicas: int = 1  # on this machine
    precision: str = "fp32"
    tf32: bool = False
    xla: bool = False
    shares_gpu: bool = False  # take GPU memory as needed, not all at once
    peers: Peers | None = None
    xla_for_training: bool = False  # even without `xla`
    memory_limit: int | None = None  # the bytes that the allocator may take on each GPU, if not the framework's choice
    soft_placement: bool = False  # TensorFlow's default, which quietly moves to the CPU what a GPU cannot run
    keeps_programs: bool = False  # on disk, once TensorFlow has compiled them; JAX always does on a GPU

    @property
    def trains_with_xla(self) -> bool:
        return self.xla or self.xla_for_training

    @property
    def can_sum_bfloat16(self) -> bool:
        """Outside XLA, TensorFlow's all-reduce on GPUs has no kernel for it."""
        return self.trains_with_xla or self.device == "cpu"

    @property
    def all_replicas(self) -> int:
        """On all machines."""
        return self.replicas * (len(self.peers.addresses) if self.peers else 1)

    def with_precision(self, precision: str) -> "Runtime":
        """That precision with its default TF32 setting."""
        return replace(self, precision=precision, tf32=precision != "fp32")
