"""The distribution strategies: one for several replicas on a machine, and one for several machines."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfmp.engines.base import CompilerOptions, Tensor
from tfmp.engines.runtime import Peers
from tfmp.engines.tensorflow.internals import set_heartbeat_timeout

# TensorFlow's device ids are hashes, for which XLA logs that it "only supports iota device assignment". Its compiler
# takes ids for ranks when it decides that GPUs can read each other's memory, and then sums with a kernel of its own.
# NCCL's path looks the ids up as the step runs, and a sum over all replicas is the same in any order of ranks.
ONLY_NCCL: CompilerOptions = {"xla_gpu_unsupported_use_all_reduce_one_shot_kernel": False}
_GROUP_KEYS = 1_000_000  # and up, clear of the strategies' own


@functools.cache
def mirrored(devices: tuple[str, ...]) -> Any:
    """One for the process: a second strategy would reuse the first one's collective keys."""
    return tf.distribute.MirroredStrategy(list(devices))


def multi_worker(peers: Peers, gpus: int) -> Any:
    """Must come before TensorFlow's first operation. Told everything, so that it detects nothing."""
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": list(peers.addresses)}),
        task_type="worker",
        task_id=peers.index,
        num_accelerators={"GPU": gpus},
        rpc_layer="grpc",
    )
    set_heartbeat_timeout(peers.patience_seconds)
    kinds = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(implementation=kinds.NCCL if gpus else kinds.RING)
    return tf.distribute.MultiWorkerMirroredStrategy(resolver, options)


def has_own_gpus(devices: Sequence[str]) -> bool:
    """Only then can XLA sum: it has no all-reduce on a CPU, and takes logical GPUs that share a GPU for one."""
    return "GPU" in devices[0] and len(devices) <= len(tf.config.get_visible_devices("GPU"))


def sum_between_programs(tensor: Tensor) -> Tensor:
    """In a replica's context. Outside XLA, TensorFlow has no all-reduce in bf16 on a GPU."""
    summed = tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor
    return tf.cast(tf.distribute.get_replica_context().all_reduce("sum", summed), tensor.dtype)


def sum_in_xla(strategy: Any, tensor: Tensor) -> Tensor:
    """The strategy's `all_reduce` feeds each call a new int32 key, whose copy to the GPU waits for the step before."""
    replicas = strategy.num_replicas_in_sync
    return tf.raw_ops.CollectiveReduceV2(
        input=tensor,
        group_size=replicas,
        group_key=_GROUP_KEYS + replicas,
        instance_key=0,
        ordering_token=[],
        merge_op="Add",
        final_op="Id",
        communication_hint="nccl",
    )
