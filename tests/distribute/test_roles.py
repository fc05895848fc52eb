import json
import os
import pty
import subprocess
import sys

import pytest

import tf_ps
from tests.distribute.launchers import srun
from tf_ps.distribute import roles, slurm
from tf_ps.distribute.roles import Role

SERVERS = ("a:1", "b:2")
KUBEFLOW = {"chief": ["c:3"], "worker": ["w:4", "w:5"], "ps": list(SERVERS)}
PADDLE = {"PADDLE_PSERVERS_IP_PORT_LIST": "a:1,b:2", "PADDLE_TRAINERS_NUM": "3"}
HETER = {**PADDLE, "PADDLE_ALL_HETER_TRAINER_IP_PORT_LIST": "g:7,h:7"}


def tf_config(kind, index, cluster=KUBEFLOW, **more):
    task = {"type": kind, "index": index}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task}), **more}


@pytest.mark.parametrize(
    ("environment", "role"),
    [
        ({}, None),
        ({"TF_CONFIG": "{}", "TF_PS_SERVERS": "a:1", "POD_IP": "a"}, None),
        (tf_config("worker", 0, {"worker": ["w:4"]}), None),
        (tf_config("chief", 0, {"chief": ["c:3"]}), None),
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"}, None),
        ({**srun(1, 0, 1), "PMI_RANK": "0", "PMI_SIZE": "1"}, None),  # mpirun -n 1 within a step
        (srun(0, 0, 0, tasks="1", size=1, SLURM_NTASKS="4", TF_PS_SERVERS="t:9"), None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_JOB_ID": "7"}, None),  # sbatch
        (srun(2, 1, 0, SLURM_PROCID=""), None),
        (srun(2, 1, 0, size=3, TF_PS_SERVERS="t:9"), Role("worker", 2, 3, ("t:9",))),
        (tf_config("chief", 0), Role("worker", 0, 3, SERVERS)),
        (tf_config("worker", 1), Role("worker", 2, 3, SERVERS)),
        (tf_config("ps", 1), Role("server", 1, 3, SERVERS)),
        (tf_config("evaluator", 0), Role("evaluator", 0, 3, SERVERS)),
        (tf_config("heter", 0, {**KUBEFLOW, "heter": ["g:7"]}), Role("heter", 0, 3, SERVERS, 1)),
        (
            tf_config("worker", 0, {"worker": ["w:4", "w:5"]}, TF_PS_SERVERS="t:9"),
            Role("worker", 0, 2, ("t:9",)),
        ),
        (tf_config("chief", 0, TF_PS_SERVERS="t:9"), Role("worker", 0, 1, ("t:9",))),
        (tf_config("ps", 1, TF_PS_SERVERS="t:9"), Role("tensorflow", 1, 1, ("t:9",))),
        (
            {**PADDLE, "TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": "2"},
            Role("worker", 2, 3, SERVERS),
        ),
        (
            {**PADDLE, "TRAINING_ROLE": "PSERVER", "POD_IP": "b", "PADDLE_PORT": "2"},
            Role("server", 1, 3, SERVERS),
        ),
        (
            {**HETER, "TRAINING_ROLE": "HETER_TRAINER", "POD_IP": "h", "PADDLE_PORT": "7"},
            Role("heter", 1, 3, SERVERS, 2),
        ),
        (
            {"PMI_RANK": "2", "PMI_SIZE": "3", "TF_PS_SERVERS": "a:1,b:2"},
            Role("worker", 2, 3, SERVERS),
        ),
        (roles.to_environment(own := Role("heter", 1, 4, SERVERS, 2, "run-1")), own),
    ],
)
def test_each_launchers_variables_give_the_role(environment, role):
    assert roles.from_environment(environment) == role


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"TF_PS_INDEX": "1"}, "TF_PS_INDEX is set, but TF_PS_ROLE"),
        ({"TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": "0"}, "PADDLE_PSERVERS_IP_PORT_LIST"),
        ({"PADDLE_TRAINER_ID": "1"}, "but TRAINING_ROLE"),
        ({**PADDLE, "TRAINING_ROLE": "TRAINER"}, "PADDLE_TRAINER_ID is not"),
        ({**PADDLE, "TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": "3"}, "the job has 3"),
        ({**PADDLE, "TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": "x"}, "whole number"),
        ({**PADDLE, "TRAINING_ROLE": "PSERVER", "POD_IP": "c", "PADDLE_PORT": "2"}, "c:2"),
        ({**PADDLE, "TRAINING_ROLE": "COORDINATOR"}, "must be TRAINER"),
        ({"TF_CONFIG": "worker"}, "TF_CONFIG must be like"),
        ({"TF_CONFIG": json.dumps({"cluster": KUBEFLOW})}, "'task'"),
        (tf_config("worker", 2), "worker 2"),
        (tf_config("worker", 0, {"worker": ["w:4", "w:5"]}), "no table servers"),
        (srun(0, 0, 0, tasks="2,1", size=3), "even number"),
        (srun(0, 0, 0, nodes="n[1-"), "SLURM_STEP_NODELIST must be like"),
        (srun(0, 0, 0, nodes="n[1-999999999999]x[1-99999999]"), "4 tasks on 2 nodes"),
        (srun(0, 0, 0, tasks="2x2"), "SLURM_STEP_TASKS_PER_NODE must be like"),
        (srun(0, 0, 0, SLURM_NODEID=""), "SLURM_NODEID is not"),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, "SLURM_STEP_NUM_TASKS is not"),
        ({"OMPI_COMM_WORLD_RANK": "0"}, "OMPI_COMM_WORLD_SIZE"),
        ({"PMI_RANK": "0", "PMI_SIZE": "3"}, "even number"),
    ],
)
def test_a_half_set_environment_is_an_error(environment, message):
    with pytest.raises(ValueError, match=message):
        roles.from_environment(environment)


def test_half_the_arguments_are_an_error():
    with pytest.raises(ValueError, match="need a `role`"):
        tf_ps.distribute.join(index=1)
    with pytest.raises(ValueError, match="`workers` and `servers` must be given"):
        tf_ps.distribute.join("worker", index=1)


def test_with_nothing_set_the_job_is_this_process():
    with tf_ps.distribute.join() as job:
        assert job.is_chief and job.workers == 1 and job.cluster.addresses == ()
        assert job.sum("n", [1, 2]).tolist() == [1, 2] and job.shard(["a", "b"]) == ["a", "b"]


def test_slurms_lists_of_nodes_expand():
    assert slurm.hosts("a[08-10,12],b.x,r[1-2]n[9-10]-ib") == [
        *("a08", "a09", "a10", "a12", "b.x"),
        *("r1n9-ib", "r1n10-ib", "r2n9-ib", "r2n10-ib"),
    ]


@pytest.mark.parametrize("ranks", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["block", "cyclic"])
@pytest.mark.parametrize("pmi", [False, True])
def test_slurms_tasks_agree_on_servers_that_are_where_they_say(ranks, pmi):
    found = []
    for rank, (node, local) in zip(ranks, [(0, 0), (0, 1), (0, 2), (1, 0)], strict=True):
        more = {"PMI_RANK": str(rank), "PMI_SIZE": "4", "PMI_JOBID": "7.0"} if pmi else {}
        found.append(roles.from_environment(srun(rank, node, local, tasks="3,1", **more)))
    servers = found[0].servers
    assert found == [Role(kind, i, 2, servers) for i in (0, 1) for kind in ("server", "worker")]
    assert len(set(servers)) == 2 and all(server.startswith("n01:") for server in servers)
    next_step = roles.from_environment(srun(0, 0, 0, tasks="3,1", SLURM_STEP_ID="1"))
    assert not set(next_step.servers) & set(servers)


@pytest.mark.parametrize(("start", "workers"), [("exec", "4"), ("", "1")], ids=["task", "typed"])
def test_a_command_typed_into_a_shell_of_srun_runs_alone(start, workers):
    code = "import os; from tf_ps.distribute import roles\n"
    code += "print(getattr(roles.from_environment(os.environ), 'workers', 1))"
    env = os.environ | srun(0, 0, 0, SLURM_PTY_PORT="1", TF_PS_SERVERS="t:9")
    shell = ["sh", "-c", f'export SLURM_TASK_PID=$$; {start} "$@"; exit', "-"]
    controller, terminal = pty.openpty()
    with open(controller), open(terminal):
        said = subprocess.check_output(
            [*shell, sys.executable, "-c", code], stdin=terminal, env=env
        )
    assert said.decode().strip() == workers
