"""Which job this process belongs to: from flags, else TF_CONFIG, else Slurm's variables."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tfmp.errors import InputError

_FLAGS = "--coordinator HOST:PORT, --num_workers and --worker_index"
_SLURM_PORTS = range(20_000, 30_000)  # below those that Linux hands out itself


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: object, source: str) -> "Address":
        match = re.fullmatch(r"(?:\[([\da-fA-F:.]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?)):(\d{1,5})", str(text))
        if not match or not 0 < int(match[3]) < 2**16:
            raise InputError(f"{source} has the address {text!r}. Write it as HOST:PORT, as in node1:29500.")
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Membership:
    coordinator: Address  # where worker 0, the chief, listens
    workers: int
    index: int
    source: str


def find_membership(
    environment: Mapping[str, str], coordinator: str | None = None, workers: int | None = None, index: int | None = None
) -> Membership:
    """`coordinator` alone replaces the address that the environment gives."""
    address = None if coordinator is None else Address.parse(coordinator, "--coordinator")
    if workers is not None or index is not None:
        if address is None or workers is None or index is None:
            raise InputError(f"{_FLAGS} go together. Pass all three.")
        if not 0 <= index < workers:
            raise InputError(f"--worker_index is {index}. With --num_workers {workers}, give 0 to {workers - 1}.")
        return Membership(address, workers, index, "flags")
    found = _from_tf_config(environment) or _from_slurm(environment)
    if found is None:
        raise InputError(f"--distributed found no other workers. Pass {_FLAGS}; or set TF_CONFIG; or start with srun.")
    return replace(found, coordinator=address or found.coordinator)


def refuse_unasked_cluster(environment: Mapping[str, str]) -> None:
    """Each task would otherwise train a run of its own."""
    counts = {
        "TF_CONFIG": sum(map(len, _read_tf_config(environment)[0].values())),
        # Not SLURM_NTASKS, which is also set where a batch script starts just one process.
        "SLURM_STEP_NUM_TASKS": _number(environment, "SLURM_STEP_NUM_TASKS") if _in_step(environment) else 1,
    }
    for variable, count in counts.items():
        if count > 1:
            raise InputError(
                f"{variable} says that this is one of {count} tasks. Pass --distributed to train one model on all, "
                "or --nodistributed if each is meant to be a run of its own."
            )


def _read_tf_config(environment: Mapping[str, str]) -> tuple[dict[str, list[object]], dict[str, object]]:
    try:
        content = json.loads(environment.get("TF_CONFIG") or "{}")
        jobs, task = dict(content.get("cluster", {})), dict(content.get("task", {}))
        if not all(isinstance(addresses, list) for addresses in jobs.values()):
            raise TypeError("a job is no list of addresses")
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"TF_CONFIG is unreadable ({error}). Unset it, or write it as "
            '{"cluster": {"worker": ["a:29500", "b:29500"]}, "task": {"type": "worker", "index": 0}}.'
        ) from error
    return {job: addresses for job, addresses in jobs.items() if addresses}, task


def _from_tf_config(environment: Mapping[str, str]) -> Membership | None:
    jobs, task = _read_tf_config(environment)
    if not jobs:
        return None
    if others := sorted(set(jobs) - {"chief", "worker"}):
        raise InputError(f"TF_CONFIG has the job {others[0]!r}. Remove it: tfmp uses only `chief` and `worker`.")
    tasks = [(job, number) for job in sorted(jobs) for number in range(len(jobs[job]))]
    own = (task.get("type"), task.get("index", 0))
    if own not in tasks:
        raise InputError(f"TF_CONFIG's `task`, {json.dumps(task)}, is not in its `cluster`. Mend `type` or `index`.")
    return Membership(Address.parse(jobs[tasks[0][0]][0], "TF_CONFIG"), len(tasks), tasks.index(own), "TF_CONFIG")


def _in_step(environment: Mapping[str, str]) -> bool:
    return "SLURM_STEP_NUM_TASKS" in environment


def _from_slurm(environment: Mapping[str, str]) -> Membership | None:
    if not _in_step(environment):
        return None
    tasks, nodes, index, job = (
        _number(environment, f"SLURM_{name}") for name in ("STEP_NUM_TASKS", "STEP_NUM_NODES", "PROCID", "JOB_ID")
    )
    if tasks != nodes:
        raise InputError(
            f"SLURM_STEP_NUM_TASKS is {tasks} on {nodes} node(s), and tfmp takes one process a machine. "
            "Give srun --ntasks-per-node=1, and tfmp --num_gpus."
        )
    # The first host of a list such as gpu[07-09,12],big1.
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", environment.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
    port = _SLURM_PORTS[job % len(_SLURM_PORTS)]
    return Membership(Address.parse(f"{first}:{port}", "SLURM_STEP_NODELIST"), tasks, index, "Slurm")


def _number(environment: Mapping[str, str], variable: str) -> int:
    text = environment.get(variable, "")
    if not text.isdecimal():
        raise InputError(f"{variable} is {text!r}, not a number. Start tfmp with srun, or pass {_FLAGS}.")
    return int(text)
