"""What each process of a job is told about the GPUs."""

import json
import os
import subprocess
import sys

import pytest

from tests import jobs
from tf_ps.distribute.gpus import GROWTH, VISIBLE
from tf_ps.jobs.job import Job, make_current

REPORT = ["sh", "-c", f'echo "${{{VISIBLE}-all}} ${{{GROWTH}-unset}}"']


@pytest.fixture(autouse=True)
def untouched(monkeypatch):
    for name in (GROWTH, VISIBLE):
        monkeypatch.delenv(name, raising=False)


def told(output):
    """In the order of the prefixes: heterogeneous workers first."""
    return [line.partition("] ")[2] for line in sorted(output.splitlines())]


@pytest.mark.parametrize(
    ("flags", "given", "expected"),
    [
        ("--workers=1", {}, ["all unset"]),
        ("--workers=2", {VISIBLE: "0,1"}, ["0,1 true"] * 2),
        ("--workers=2", {GROWTH: "false"}, ["all false"] * 2),
        ("--workers=2 --split-gpus", {VISIBLE: "7,5,3,2,1"}, ["7,5 true", "3,2 true"]),
        ("--workers=3 --split-gpus", {}, ["0 true", "1 true", "0 true"]),
        ("--workers=2 --split-gpus", {VISIBLE: ""}, [" true"] * 2),
        ("--workers=2 --heter-workers=2 --split-gpus", {}, ["0 true", "1 true", " true", " true"]),
    ],
)
def test_the_launcher_divides_gpus_and_their_memory(tmp_path, flags, given, expected):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: H100'; echo 'GPU 1: H100'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {**given, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    # No worker calls the server, so none is started.
    command = [*jobs.TF_PS, "launch", "--servers=127.0.0.1:1", *flags.split(), "--", *REPORT]
    assert told(jobs.run(command, env=env).stdout) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected"), [([], ["4", "5"]), (["--device=GPU:1"], ["4,5"] * 2)]
)
def test_a_commands_workers_get_their_own_gpus_unless_it_names_one(tmp_path, flags, expected):
    (tmp_path / "log.csv").write_text("click,a\n1,x\n0,y\n")
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "if 'TF_PS_INDEX' in os.environ:\n"
        f"    open('gpus' + os.environ['TF_PS_INDEX'], 'w').write(os.environ['{VISIBLE}'])\n"
        "    os._exit(0)\n"
    )
    path = os.pathsep.join([str(tmp_path), str(jobs.ROOT)])
    command = [*jobs.TF_PS, "train", "log.csv", "--workers=2", *flags]
    jobs.run(command, env={VISIBLE: "4,5", "PYTHONPATH": path}, cwd=tmp_path)
    assert [(tmp_path / f"gpus{index}").read_text() for index in (0, 1)] == expected


def test_a_worker_of_any_other_launcher_leaves_memory_for_the_rest(on_servers):
    code = (
        "import json, os, tf_ps\n"
        "with tf_ps.distribute.join(name='gpus'):\n"
        f"    print(json.dumps(os.environ.get('{GROWTH}')))"
    )
    env = {"PMI_RANK": "1", "PMI_SIZE": "2", "TF_PS_SERVERS": ",".join(on_servers(2).addresses)}
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | env)
    assert json.loads(output) == "true"


@pytest.mark.parametrize(("gpus", "found"), [(1, "/GPU:0"), (2, "/GPU:1")])
def test_the_gpu_of_a_workers_index_is_its_only_one_if_it_was_given_one(monkeypatch, gpus, found):
    import tensorflow as tf

    from tf_ps.graph.placement import find_device

    devices = [tf.config.LogicalDevice(f"/device:GPU:{i}", "GPU") for i in range(gpus)]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda: devices)
    with make_current(Job("heter", 1, 2, 2)):
        assert find_device("GPU:1") == found
        with pytest.raises(ValueError, match="no device 'GPU:2'"):
            find_device("GPU:2")
