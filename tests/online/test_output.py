"""What a job deletes and replaces in its output, on every kind of file system."""

import fcntl
import itertools
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import tf_ps
from tests.online.jobs import FIRST_DAY, bits, job_keys, small_trainer, write_job
from tests.storage.places import slow
from tf_ps.online import Follower, Hooks, Publishing
from tf_ps.online.config.job_file import JobFile
from tf_ps.online.output import checkpoints, lock
from tf_ps.online.output.publishing import delete_oldest
from tf_ps.releases.artefact import Artefact
from tf_ps.releases.donefiles import Donefiles, Entry
from tf_ps.releases.schedule import Pass
from tf_ps.releases.store import Store
from tf_ps.storage.saved_rows import SavedRows

FORMATS = Path(__file__).parents[1] / "formats" / "online-v1"
USERS = {
    name: name.encode()
    for name in ("20240501/1/part.csv", "20240501/1/000/part-000-00000.gz", "20240501/0000/a.csv")
} | {"20240501/1/dnn_plugin/mine.json": b"{}", "20240501/base/notes.txt": b"."}


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.5)


@pytest.fixture(scope="module")
def trained(logs, tmp_path_factory):
    trainer = small_trainer(tmp_path_factory.mktemp("trained"), logs)
    trainer.run()
    return trainer


def checkpoint(trainer, output, number):
    """What the trainer does to its output at a checkpoint, with one kept."""
    done, entry = Donefiles(output), Entry(Pass(FIRST_DAY, number), "checkpoint")
    if entry not in done.entries("checkpoint"):
        checkpoints.save(output, entry, {"own": trainer.phases[0].tables[0]}, trainer.phases)
        done.record(entry)
    delete_oldest(output, done.entries("checkpoint")[:-1])


def recorded(output):
    """The passes in the donefile, of which the last must be whole."""
    entries = Donefiles(output).entries("checkpoint")
    saved = Artefact(output.within(entries[-1].folder))
    assert all(map(saved.read, saved.files))
    assert SavedRows(saved.table_folder("own")).stats()["rows"]
    return [entry.at.number for entry in entries]


def stride(place):
    """Each call on a disk and on HDFS, and a sample where each is a request."""
    return {"gs": 3, "s3": 5}.get(place.url[:2], 1)


@pytest.mark.parametrize("place", slow("disk", "hdfs", "gcs", "s3"), indirect=True)
@pytest.mark.parametrize("failure", ["refused", "outage"])
def test_a_failed_call_loses_no_checkpoint_no_line_and_no_file_of_the_users(
    place, trained, failure
):
    for name, data in USERS.items():
        place.write(name, data)
    output, numbers = Store(place.url, place.options, guard=lambda: None), [1]
    checkpoint(trained, output, 1)
    for attempt in place.each_failure(failure, stride(place)):
        numbers.append(len(numbers) + 1)
        is_saved = attempt(lambda: checkpoint(trained, output, numbers[-1]))
        assert recorded(output) in [numbers, numbers if is_saved else numbers[:-1]]
        checkpoint(trained, output, numbers[-1])
    assert recorded(output) == numbers
    output.delete_drafts("", bool)  # as the next trainer does
    kept = ("donefile.txt", f"20240501/{numbers[-1]}/")
    assert {n: data for n, data in place.contents().items() if not n.startswith(kept)} == USERS


@pytest.mark.parametrize("place", ["hdfs", *slow("gcs", "s3")], indirect=True)
def test_no_failed_call_makes_a_lease_refuse_its_holder_or_seem_free(place):
    store = Store(place.url, place.options)
    claim = lock._Claim(store)

    def renew():
        store.guarded(claim.check).write(".trainer", claim.text())

    store.write(".trainer", claim.text())
    for failure in ("refused", "outage"):
        for attempt in place.each_failure(failure):
            attempt(renew)
            claim.check()


@pytest.mark.parametrize("place", slow("disk", "hdfs", "gcs", "s3"), indirect=True)
def test_a_trainer_that_stalls_anywhere_and_is_replaced_changes_nothing(
    place, calls, trained, monkeypatch
):
    monkeypatch.setattr(lock._Lease, "_renew", lambda _: None)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0)
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # a lock that stays on its host

    def finished_files(here):
        return {n: data for n, data in here.contents().items() if "/." not in f"/{n}"}

    def take_over():
        with calls.before(-1, None), lock.locked(store) as check:
            trained.phases[0].tables[0].push([number + 1], np.ones((1, 3)))
            checkpoint(trained, store.guarded(check), 2)
        return finished_files(here)

    for number in itertools.count(0, stride(place)):
        here = place.within(str(number))
        store = Store(here.url, here.options)
        with lock.locked(store) as check:
            checkpoint(trained, store.guarded(check), 1)
            with calls.before(number, take_over) as left, suppress(OSError, tf_ps.TableError):
                checkpoint(trained, store.guarded(check), 2)
        assert recorded(store) == [1, 2]
        if not left:
            break
        assert finished_files(here) == left[0]


def test_a_trainer_whose_lock_file_was_deleted_gives_way_to_the_next(tmp_path):
    with lock.locked(store := Store(tmp_path, None)) as check:
        (tmp_path / ".trainer").unlink()
        with lock.locked(store), pytest.raises(tf_ps.TableError, match="Another trainer"):
            store.guarded(check).write("donefile.txt", b"late")
    assert store.names() == [".trainer"]


@pytest.mark.parametrize("place", ["gcs"], indirect=True)
def test_a_trainer_that_lost_its_lease_publishes_logs_and_prunes_nothing(place, logs):
    class TakeOver(Hooks):
        def on_phase_end(self, at, phase, metrics):
            if at.number == 2:
                self.trainer._done.output.write("20240501/delta-2/_online.json", b"theirs")
                place.write(".trainer", b'{"holder": "the successor", "token": "theirs"}')
                before.update(place.contents())

    before, options = {}, {"publishing": Publishing(every=1), "storage_options": place.options}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lock._Lease, "_renew", lambda _: None)
        with pytest.raises(tf_ps.TableError, match=r"Another trainer \(the successor\)"):
            small_trainer(place.url, logs, hooks=[TakeOver()], **options).run()
    assert place.contents() == before


@pytest.mark.parametrize("place", slow("hdfs", "gcs"), indirect=True)
def test_a_job_reads_resumes_prunes_and_is_followed(place, logs, finished, tmp_path):
    for path in logs.rglob("*/*/*"):
        if path.is_file():
            place.write(str(path.relative_to(logs)), path.read_bytes())
    given = place.contents()
    for days in (1, 2):
        keys = job_keys(place.url, days, output=place.url, storage_options=place.options or {})
        tf_ps.online.run(write_job(tmp_path, {**keys, "checkpoint": {"every": 2, "keep": 2}}))
    found = place.contents()
    assert found.items() > given.items()
    for name, data in found.items():
        (path := tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    pruned = ("20240501/0", "20240501/2", "20240502/0")
    assert bits(tmp_path / "copy") == {k: v for k, v in bits(finished).items() if k not in pruned}
    assert Follower(place.url, storage_options=place.options).step().release == "20240503/base"


def test_pruning_an_output_of_version_1_leaves_only_the_users_files(place):
    for path in filter(Path.is_file, (top := FORMATS / "output").rglob("*")):
        place.write(str(path.relative_to(top)), path.read_bytes())
    for name, data in USERS.items():
        place.write(name, data)
    done = Donefiles(output := Store(place.url, place.options, guard=lambda: None))
    delete_oldest(output, done.entries("checkpoint"))
    delete_oldest(output, done.releases())
    assert {name: data for name, data in place.contents().items() if "/" in name} == USERS


def test_a_users_table_where_a_checkpoint_would_go_is_refused_and_kept(trained, tmp_path):
    trained.phases[0].tables[0].save(tmp_path / "20240501/1/000")
    before = (tmp_path / "20240501/1/000/_manifest.json").read_bytes()
    with pytest.raises(tf_ps.TableError, match="000 holds a saved table that this job did not"):
        checkpoint(trained, Store(tmp_path, None), 1)
    assert (tmp_path / "20240501/1/000/_manifest.json").read_bytes() == before


@pytest.mark.parametrize(
    ("output", "root", "template", "is_refused"),
    [
        ("ads", "ads", "%Y%m%d/%H", True),
        ("link", "ads/", "%Y%m%d/%H/clicks", True),
        ("ads/logs", "ads", "logs/%Y%m%d/%H", True),
        ("ads/20240501/0100/out", "ads", "%Y%m%d/%H%M", True),
        ("s3a://b/ads/", "s3://b/ads", "%Y%m%d/%H", True),
        ("ads", "ads", "%Y%m%d/%H%M", False),
        ("ads/out", "ads", "%Y%m%d/%H", False),
        ("gs://b/ads", "s3://b/ads", "%Y%m%d/%H", False),
    ],
)
def test_saves_never_go_among_the_logs(output, root, template, is_refused, tmp_path):
    (tmp_path / "link").symlink_to("ads")
    schedule = {"start": FIRST_DAY, "split_minutes": 60}
    keys = job_keys("", output=output, data={"root": root, "template": template}, schedule=schedule)
    if is_refused:
        with pytest.raises(ValueError, match=r"output: The output .* among the logs in"):
            JobFile.read(write_job(tmp_path, keys))
    else:
        assert JobFile.read(write_job(tmp_path, keys)).keys.output == output


def test_nor_do_those_of_a_job_in_python(tmp_path):
    with pytest.raises(ValueError, match="among the logs"):
        small_trainer(tmp_path, tmp_path, source={"template": "%Y%m%d/%-H"})


ALIASES = "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9))
MERGES = "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i},' * 9}]}}\n" for i in range(9))
CHAIN = "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(60))
TOO_MUCH = {
    "50 levels": "output: " + "[" * 5000,
    "at most 50 levels": "a0: &a0 x\n" + CHAIN,
    "50,000 values": "a0: &a0 x\n" + ALIASES,
    "at most 50,000 values": "a0: &a0 {x: 1}\n" + MERGES,
    "1,048,576 characters": f"a0: &a0 {'x' * 60_000}\n" + ALIASES,
    "in one value": "seed: " + "1:" * 40_000 + "1",
    "inside its own anchor": "seed: &a [*a]",
    "larger than 1 MiB": "#" * (2 << 20),
    "does not suit its type": "seed: !!bool perhaps",
    "expected a mapping": "seed: !!map [1]",
    "fleet_desc may have at most 50 levels": "tables: {t: {fleet_desc: deep.prototxt}}",
}


@pytest.mark.parametrize("problem", TOO_MUCH)
def test_a_job_file_past_a_limit_is_refused(problem, tmp_path):
    (tmp_path / "deep.prototxt").write_text("a {" * 400 + "}" * 400)
    (tmp_path / "job.yaml").write_text(TOO_MUCH[problem])
    with pytest.raises(ValueError, match=f"job.yaml.*{problem}"):
        JobFile.read(tmp_path / "job.yaml")


def test_a_job_file_may_use_aliases(tmp_path):
    keys = job_keys("logs")
    keys["phases"][1]["slots"] = keys["slots"]
    assert "*id001" in (path := write_job(tmp_path, keys)).read_text()
    assert JobFile.read(path).keys.phases[1].slots == keys["slots"]


def test_a_nested_line_in_a_donefile_is_refused(tmp_path):
    (tmp_path / "xbox_base_done.txt").write_text("[" * 100_000)
    with pytest.raises(tf_ps.TableError, match="has a line that tf_ps did not write"):
        Follower(tmp_path).step()
