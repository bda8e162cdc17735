import json

import pytest

from tests.support import tiny_arguments
from tfmp.distributed.membership import Address, Membership, find_membership, refuse_unasked_cluster
from tfmp.errors import InputError


def tf_config(kind="worker", index=1, **jobs):
    cluster = jobs or {"worker": ["a:1", "b:2"]}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}


def slurm(**changes):
    step = {"STEP_NUM_TASKS": 3, "STEP_NUM_NODES": 3, "STEP_NODELIST": "n[1-3]", "PROCID": 2, "JOB_ID": 123456}
    return {f"SLURM_{name}": str(value) for name, value in (step | changes).items()}


def test_flags_come_before_tf_config_and_that_before_slurm():
    both = slurm() | tf_config()
    assert find_membership(both, "[::1]:7", 4, 0) == Membership(Address("::1", 7), 4, 0, "flags")
    assert find_membership(both) == Membership(Address("a", 1), 2, 1, "TF_CONFIG")
    assert find_membership(slurm() | {"TF_CONFIG": "{}"}) == Membership(Address("n1", 23456), 3, 2, "Slurm")
    assert find_membership(slurm(), "n1-ib:9") == Membership(Address("n1-ib", 9), 3, 2, "Slurm")


@pytest.mark.parametrize(("kind", "index", "expected"), [("chief", 0, 0), ("worker", 0, 1), ("worker", 1, 2)])
def test_a_chief_job_comes_first(kind, index, expected):
    found = find_membership(tf_config(kind, index, worker=["a:1", "b:2"], chief=["c:3"]))
    assert found == Membership(Address("c", 3), 3, expected, "TF_CONFIG")


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b,c", "a"), ("gpu[07-08,12]", "gpu07"), ("big1,n[1,3]", "big1"), ("r[2,4]n[01-02].site,x", "r2n01.site")],
)
def test_slurms_first_node_is_the_chief(nodes, first):
    assert find_membership(slurm(STEP_NODELIST=nodes)).coordinator.host == first


@pytest.mark.parametrize(
    ("environment", "flags", "named"),
    [
        ({}, (), "found no other workers"),
        ({"SLURM_NTASKS": "2"}, (), "start with srun"),
        ({}, ("a:1", 2), "go together"),
        ({}, ("a:1", 2, 2), "--worker_index is 2"),
        ({}, ("a", 2, 0), "--coordinator has the address 'a'"),
        ({}, ("a:70000", 2, 0), "HOST:PORT"),
        ({"TF_CONFIG": "{"}, (), "TF_CONFIG is unreadable"),
        ({"TF_CONFIG": "[]"}, (), "TF_CONFIG is unreadable"),
        (tf_config(worker="a:1"), (), "TF_CONFIG is unreadable"),
        (tf_config(index=2), (), "is not in its `cluster`"),
        (tf_config(worker=["a:1", "b:2"], ps=["c:3"]), (), "the job 'ps'"),
        (slurm(STEP_NUM_NODES=1), (), "--ntasks-per-node=1"),
        (slurm(PROCID=""), (), "SLURM_PROCID"),
        (slurm(STEP_NODELIST=""), (), "SLURM_STEP_NODELIST"),
    ],
)
def test_a_bad_cluster_is_refused_by_name(environment, flags, named):
    with pytest.raises(InputError, match=named):
        find_membership(environment, *flags)


def test_one_task_needs_no_flag():
    for environment in ({"SLURM_NTASKS": "4"}, slurm(STEP_NUM_TASKS=1), tf_config(index=0, worker=["a:1"])):
        refuse_unasked_cluster(environment)


@pytest.mark.parametrize("environment", [slurm(), tf_config()])
def test_several_tasks_must_say_whether_they_are_one_run(cli, tmp_path, monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    arguments = tiny_arguments(tmp_path, "data.eval=null")
    assert "Pass --distributed" in cli.refused("train", *arguments)
    assert "needs `data.eval`" in cli.refused("train", *arguments, "--nodistributed", "--with_eval")
    assert "need --distributed" in cli.refused("train", *arguments, "--num_workers", 2)
