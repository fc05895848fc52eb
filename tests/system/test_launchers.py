"""The same script, unchanged, under each launcher."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile

import pytest

from tests import jobs

pytestmark = pytest.mark.slow

SCRIPT = [sys.executable, str(jobs.ROOT / "examples" / "many_workers.py")]
LAUNCH = [*jobs.TF_PS, "launch", "--servers=2", "--workers=2"]


def check(output):
    (line,) = [line for line in output.splitlines() if '"auc"' in line]
    result = json.loads(line[line.index("{") :])
    assert result.pop("auc") > 0.75
    assert result == {"workers": 2, "servers": 2, "scored": 4000, "shows": 4 * 40_000}


@pytest.mark.parametrize("flags", [[], ["--synchronous"]])
def test_under_our_launcher(flags):
    check(jobs.run([*LAUNCH, "--", *SCRIPT, *flags]).stdout)


def mpirun(ranks):
    assert shutil.which("mpirun"), "this needs Open MPI (Debian: apt install openmpi-bin)"
    on_loopback = ["--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"]
    on_loopback += ["--mca", "oob_tcp_if_include", "lo"]
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", *on_loopback, "-n", ranks]


def test_under_mpirun():
    check(jobs.run([*mpirun(4), *SCRIPT]).stdout)


def become_what_binds_the_servers_port():
    from tf_ps.distribute import roles

    role = roles.from_environment(os.environ)
    if role.kind == "server":
        address = "127.0.0.1", int(role.servers[0].rpartition(":")[2])
        code = f"import socket; print(socket.socket().bind({address}))"
        os.execv(sys.executable, [sys.executable, "-c", code])


def test_a_rank_keeps_its_port_from_other_sockets_until_its_server_listens():
    done = jobs.run([*mpirun(2), *jobs.command_for(become_what_binds_the_servers_port)], False)
    assert "Address already in use" in done.stderr


def kill_own_actor_once():
    import tf_ps

    with tf_ps.distribute.join() as job:
        if job.index == 1 and not job.rejoined:
            os.kill(os.getppid(), 9)
            jobs.wait_until(lambda: False)  # the actor's guard ends this process
        job.announce("back") if job.rejoined else job.wait_for("back")
        print("done", job.rejoined)


def launch_on_a_ray_cluster():
    import ray

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # its sockets need a short path
        started = ray.init(
            address="local",
            num_cpus=2,
            num_gpus=2,  # Ray takes this on trust
            include_dashboard=False,
            object_store_memory=100 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        try:
            on_ray = [*LAUNCH, "--ray", started.address_info["gcs_address"], "--"]
            for command in (SCRIPT, jobs.command_for(kill_own_actor_once)):
                subprocess.run([*on_ray, *command], check=True, timeout=300)
            report = ["sh", "-c", 'echo "$TF_PS_ROLE has GPU $CUDA_VISIBLE_DEVICES."']
            for flags in (["--split-gpus"], ["--workers=3", "--heter-workers=3"]):
                command = [*on_ray[:-1], "--servers=127.0.0.1:1", *flags, "--", *report]
                subprocess.run(command, check=True, timeout=300)
        finally:
            ray.shutdown()


def test_on_ray_which_also_brings_back_a_worker_whose_actor_died():
    if not jobs.own_network():
        pytest.skip("Ray probes the network and a cloud's metadata, so it runs in a namespace only")
    done = jobs.run(jobs.command_for(launch_on_a_ray_cluster), env={"RAY_USAGE_STATS_ENABLED": "0"})
    check(done.stdout)
    assert "[worker 0] done False" in done.stdout and "[worker 1] done True" in done.stdout
    assert sorted(re.findall(r"worker has GPU (.*)\.", done.stdout)) == ["", "", "", "0", "1"]
    assert sorted(re.findall(r"heter has GPU (.*)\.", done.stdout)) in (list("001"), list("011"))
