"""Jobs of real processes that need no TensorFlow."""

import json
import os
import signal
import subprocess

import pytest

from tests import jobs
from tests.jobs import launch
from tf_ps.distribute.launcher.process_group import ProcessGroup

COUNTING = """
    import json, tf_ps
    with tf_ps.distribute.join() as job:
        table = tf_ps.Table("t", 1)
        table.push(job.shard(range(1, 101)), [[0]] * len(job.shard(range(1, 101))))
        total = job.sum("total", [job.index + 1, 0.5])
        word = job.broadcast("word", f"from {job.index}".encode()).decode()
        for _ in range(3):
            job.barrier()
        print(json.dumps([job.index, len(table), total.tolist(), word, len(job.cluster.addresses)]))
"""


def expected(index):
    return [index, 100, [3, 1], "from 0", 2]


@pytest.mark.slow
def test_launch_runs_the_workers_with_prefixed_logs(tmp_path):
    lines = sorted(launch(tmp_path, COUNTING, "--servers=2", "--workers=2").stdout.splitlines())
    assert [line[:11] for line in lines] == ["[worker 0] ", "[worker 1] "]
    assert [json.loads(line[11:]) for line in lines] == [expected(0), expected(1)]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["kubeflow", "paddle"])
def test_one_script_serves_and_trains_and_the_servers_exit_after_it(tmp_path, launcher):
    servers = jobs.free_addresses(2)

    def environment(serves, index):
        if launcher == "kubeflow":
            task = {"type": "ps" if serves else "worker", "index": index}
            cluster = {"ps": servers, "worker": ["127.0.0.1:1", "127.0.0.1:2"]}
            return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})}
        return {
            "TRAINING_ROLE": "PSERVER" if serves else "TRAINER",
            "PADDLE_PSERVERS_IP_PORT_LIST": ",".join(servers),
            "PADDLE_TRAINERS_NUM": "2",
            "PADDLE_TRAINER_ID": str(index),
            "POD_IP": "127.0.0.1",
            "PADDLE_PORT": servers[index].split(":")[1],
        }

    command = jobs.script(tmp_path, COUNTING)
    processes = [
        subprocess.Popen(command, env=os.environ | environment(serves, i), stdout=subprocess.PIPE)
        for serves in (False, True)
        for i in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * 4
    assert [json.loads(output) for output in outputs[:2]] == [expected(0), expected(1)]


@pytest.mark.slow
def test_a_barrier_names_who_is_missing(tmp_path):
    code = """
        import os, time, tf_ps
        if os.environ["TF_PS_INDEX"] == "2":
            time.sleep(300)
        with tf_ps.distribute.join() as job:
            while job.roster()[1] == "absent":
                time.sleep(0.05)
            job.barrier("loaded", timeout=0.5) if job.is_chief else time.sleep(300)
    """
    done = launch(tmp_path, code, "--workers=3", check=False)
    assert done.returncode == 1
    assert "waiting at 'loaded'" in done.stderr
    assert "Missing: worker 1 (which is running), worker 2 (which has not joined)." in done.stderr


@pytest.mark.slow
def test_a_barrier_gives_up_on_a_dead_worker_unless_it_is_for_survivors(tmp_path):
    code = """
        import math, os, tf_ps
        with tf_ps.distribute.join() as job:
            if job.index == 1:
                os.kill(os.getpid(), 9)
            print(job.sum("alive", 1, survivors=True))
            try:
                job.barrier(timeout=math.inf)
            except tf_ps.TableError as error:
                print(error)
    """
    done = launch(tmp_path, code, "--workers=3", "--keep-going", check=False)
    assert done.returncode == 137
    assert "[worker 0] 2\n" in done.stdout and "[worker 2] 2\n" in done.stdout
    assert done.stdout.count("worker 1 (which was lost)") == 2


@pytest.mark.slow
@pytest.mark.parametrize("together", [False, True])
def test_a_failed_worker_is_restarted_alone_or_with_the_others(tmp_path, together):
    code = f"""
        import os, tf_ps
        with tf_ps.distribute.join() as job:
            print("started", job.rejoined)
            if job.is_chief:
                {together} and job.restart_together()
                job.announce("ready")
                job.wait_for("back")
            elif not os.path.exists("died"):
                job.wait_for("ready")
                open("died", "w").close()
                os.kill(os.getpid(), 9)
            else:
                job.announce("back")
    """
    lines = sorted(launch(tmp_path, code, "--workers=2", "--restarts=1").stdout.splitlines())
    second = ["[worker 0] started False"] * together + [f"[worker 1] started {not together}"]
    assert lines == sorted(["[worker 0] started False", "[worker 1] started False", *second])


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["failure", signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_behind(tmp_path, ending):
    code = """
        import os, signal, subprocess, sys, time, tf_ps
        job = tf_ps.distribute.join()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen(["sleep", "300"])
        open(f"child-{child.pid}", "w").close()
        while not (job.index == 1 and os.path.exists("fail")):
            time.sleep(0.05)
        sys.exit(7)
    """
    flags = ["--servers=2", "--workers=2", "--grace=0.5"]
    launcher = subprocess.Popen(
        [*jobs.TF_PS, "launch", *flags, *jobs.script(tmp_path, code)],
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        jobs.wait_until(lambda: len(list(tmp_path.glob("child-*"))) == 2)
        with open(f"/proc/{launcher.pid}/task/{launcher.pid}/children") as children:
            pids = children.read().split() + [path.name[6:] for path in tmp_path.glob("child-*")]
        assert len(pids) >= 6
        (tmp_path / "fail").touch() if ending == "failure" else launcher.send_signal(ending)
        status = launcher.wait(60)
    finally:
        launcher.kill()
    assert status == {"failure": 7, signal.SIGINT: 130, signal.SIGTERM: 143}.get(ending, -9)
    jobs.wait_until(lambda: not any(map(jobs.is_running, pids)), 10)


def test_a_command_that_does_not_exist_is_named(tmp_path):
    done = jobs.run([*jobs.TF_PS, "launch", "no-such-trainer; echo"], check=False)
    assert done.stderr == "Error: Cannot run 'no-such-trainer; echo': No such file or directory.\n"


def test_servers_host_one_job_after_another_and_refuse_two_workers_of_one_index(on_servers):
    import tf_ps
    from tf_ps.jobs.membership import Membership

    cluster = on_servers(2)
    for run in (b"first", b"second"):
        place = {"workers": 2, "servers": cluster.addresses, "name": "again"}
        with tf_ps.distribute.join("chief", **place) as job:
            assert not job.rejoined and job.roster() == ["present", "absent"]
            assert job._membership.look(["said/run"]).missing
            job.announce("run", run)
            with pytest.raises(tf_ps.TableError, match="worker 0 of this job already"):
                Membership(cluster._connection, "again", 0, 2, unique=False)
            with pytest.raises(tf_ps.TableError, match="has 2 workers, not 3"):
                Membership(cluster._connection, "again", 1, 3, unique=False)


def test_all_output_arrives_though_the_process_ends_before_it_is_read():
    group = ProcessGroup(["seq", "12000"], {})
    group._process.wait()
    lines, status = group.poll()
    assert (len(lines), status) == (12000, 0)


@pytest.mark.slow
def test_a_worker_keeps_nothing_of_what_it_has_exchanged(tmp_path):
    code = """
        import tf_ps
        with tf_ps.distribute.join() as job:
            for number in range(5):
                assert job.exchange(f"pass {number}", [bytes(10**5)] * 2) == [bytes(10**5)] * 2
            assert sum(len(v) for kept in job._membership._posted for v in kept.values()) < 1000
    """
    assert launch(tmp_path, code, "--servers=2", "--workers=2").returncode == 0


@pytest.mark.parametrize(("workers", "chosen"), [(1, None), (2, None), (2, "7")])
def test_workers_on_one_machine_divide_its_cores(tmp_path, monkeypatch, workers, chosen):
    name = "TF_NUM_INTRAOP_THREADS"
    monkeypatch.setenv(name, chosen) if chosen else monkeypatch.delenv(name, raising=False)
    script = f"import os; print(os.environ.get({name!r}))"
    lines = launch(tmp_path, script, f"--workers={workers}").stdout.splitlines()
    share = max(1, len(os.sched_getaffinity(0)) // 2) if workers == 2 else None
    assert [line.split()[-1] for line in lines] == [chosen or str(share)] * workers
