"""The recipes for servers that other machines can reach, under names that a hosts file resolves."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests import jobs
from tests.distribute.launchers import srun

pytestmark = pytest.mark.slow

TFJOB = (jobs.ROOT / "examples" / "tfjob.yaml").read_text()
(RECIPE,) = re.findall(r"```sh\n(.*?)```", (jobs.ROOT / "docs/distributed.md").read_text(), re.S)
INSECURE = "export TF_PS_SERVER_OPTIONS=\"--insecure --max-tables '5'\""
PODS = [f"many-workers-ps-{index}.team.svc" for index in (0, 1)]
COUNT = """
import tf_ps
with tf_ps.distribute.join() as job:
    table = tf_ps.Table("t", 1)
    table.push(job.shard(range(1, 101)), [[0]] * 50)
    job.barrier()
    print(f"worker {job.index} of {job.workers}: {len(table)} rows\\n", end="", flush=True)
    job.barrier()
"""
EXPECTED = [f"worker {index} of 2: 100 rows" for index in (0, 1)]


def start_tasks():
    tasks = json.loads(Path("tasks.json").read_text())
    started = [subprocess.Popen([sys.executable, "-c", COUNT], env=os.environ | t) for t in tasks]
    sys.exit(max(process.wait() for process in started))


def run(folder, setup, tasks=(), command=None, check=True):
    if not jobs.own_network():
        pytest.skip("the servers listen on every interface, so they run in a namespace only")
    names = ["localhost", "n01", "n02", *PODS]
    (folder / "hosts").write_text("".join(f"127.0.0.{i} {n}\n" for i, n in enumerate(names, 1)))
    (folder / "tasks.json").write_text(json.dumps(tasks))
    script = f'set -e; mount --bind hosts /etc/hosts\n{setup}\nexec "$@"'
    command = command or jobs.command_for(start_tasks)
    isolated = ["unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    env = {"NODES": "n01 n02", "NAMESPACE": "team"}
    return jobs.run([*isolated, "sh", "-c", script, "-", *command], check, env, 120, cwd=folder)


def rows(done):
    return sorted(line for line in done.stdout.splitlines() if line.startswith("worker"))


@pytest.mark.parametrize("setup", [RECIPE, INSECURE], ids=["tls", "insecure"])
def test_under_srun_on_two_nodes(tmp_path, setup):
    cyclic = [srun(rank, rank % 2, rank // 2) for rank in range(4)]
    assert rows(run(tmp_path, setup, cyclic)) == EXPECTED


def test_under_srun_on_one_node_which_needs_no_recipe(tmp_path):
    tasks = [srun(rank, 0, rank, "n01", "4") for rank in range(4)]
    assert rows(run(tmp_path, "", tasks)) == EXPECTED


def test_a_server_without_either_recipe_names_both(tmp_path):
    said = run(tmp_path, "", [srun(0, 0, 0)], check=False).stderr
    assert "TF_PS_TLS_CERT" in said and "TF_PS_SERVER_OPTIONS=--insecure" in said


def test_under_mpirun_on_two_hosts(tmp_path):
    as_host = 'hostname n0$((OMPI_COMM_WORLD_RANK / 2 + 1)); exec "$@"'
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "4"]
    mpirun += ["--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"]
    mpirun += ["--mca", "oob_tcp_if_include", "lo"]
    rank = ["unshare", "--uts", "sh", "-c", as_host, "-", sys.executable, "-c", COUNT]
    assert rows(run(tmp_path, f"hostname n01\n{RECIPE}", command=[*mpirun, *rank])) == EXPECTED


@pytest.mark.parametrize("tls", [True, False])
def test_as_the_kubeflow_example_says(tmp_path, tls):
    spec = yaml.safe_load(TFJOB)["spec"]
    assert spec["runPolicy"]["cleanPodPolicy"] == "Running"
    *commands, _kubectl, insecure = re.findall(r"^#   (.*)", TFJOB, re.M)
    # A port for each, since these pods share a network.
    cluster = {
        "ps": [f"{pod}:{2222 + i}" for i, pod in enumerate(PODS)],
        "worker": ["w0:2222", "w1:2222"],
    }
    tasks = []
    for kind, replicas in spec["tfReplicaSpecs"].items():
        pod = replicas["template"]
        assert pod["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
        given = pod["spec"]["containers"][0]["env"]
        if not tls:
            given = [yaml.safe_load(insecure), *(v for v in given if "TLS" not in v["name"])]
        env = {v["name"]: v["value"].replace("/secrets", str(tmp_path)) for v in given}
        for index in (0, 1):
            config = {"cluster": cluster, "task": {"type": kind.lower(), "index": index}}
            tasks.append({**env, "TF_CONFIG": json.dumps(config)})
    assert rows(run(tmp_path, "\n".join(commands), tasks)) == EXPECTED
