import json

import pytest

import tf_ps
from tf_ps.distribute import roles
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
        (tf_config("worker", 0, {"worker": ["w:4"]}), "no table servers"),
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
