"""A saved table stays whole, whichever call fails and whatever runs beside it."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import numpy as np
import pytest

import tf_ps
from tests.jobs import wait_until
from tests.storage.places import FAILURES, slow
from tf_ps.protos.tf_ps_pb2 import Selection
from tf_ps.storage import folder as folder_module
from tf_ps.storage import parts, records
from tf_ps.storage.folder import Folder
from tf_ps.storage.manifest import File, Manifest
from tf_ps.storage.saved_rows import SavedRows, most_shown

SETTINGS = tf_ps.Table("t", 2, cluster=tf_ps.embedded())._settings
DTYPE = records.record_type(SETTINGS, False)
LOCKLESS = ["disk without locks", "hdfs", *slow("gcs", "s3")]
USERS = {"notes.txt": b"1", "part-0123456789abcdef-mine.csv": b"2"}


def save(place, show, save_id="", table="t"):
    """Two parts, whose rows tell which save they are from."""
    folder, written = Folder(place.url, place.options), []
    with folder.saving(table, "base", save_id=save_id) as save_id:
        for key in range(2):
            rows, name = np.zeros(1, DTYPE), f"part-{save_id}-{key:05d}.parquet"
            rows["key"], rows["show"] = key, show
            part = parts.write(folder.draft(name), [rows], SETTINGS, False, folder.options)
            written.append(File(name, part.rows, part.bytes, part.sha256))
        folder.commit(Manifest("base", save_id, table, SETTINGS, parts=written))


def tries(*arguments, **options):
    with suppress(OSError, tf_ps.TableError):
        save(*arguments, **options)
        return True
    return False


def saved(place):
    first, second = SavedRows(Folder(place.url, place.options)).top(5)["show"].to_pylist()
    assert first == second
    return first


def unlisted(place):
    listed = Folder(place.url, place.options).manifest().parts
    return set(place.names()) - {"_manifest.json", *(part.name for part in listed)}


@pytest.mark.parametrize("place", ["disk", *LOCKLESS], indirect=True)
@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_call_leaves_the_old_save_or_the_new(place, failure, monkeypatch):
    for name, data in USERS.items():
        place.write(name, data)
    save(place, 1)
    for attempt in place.each_failure(failure):
        is_saved = attempt(lambda: save(place, 2))
        assert saved(place) in ({2} if is_saved else {1, 2})
        with monkeypatch.context() as later:
            if failure != "refused":  # which can leave a manifest's draft
                later.setattr(folder_module, "_ABANDONED_SECONDS", -60)
            save(place, 1)
        assert unlisted(place) == set(USERS)
    assert saved(place) == 1 and place.contents().items() > USERS.items()


@pytest.mark.parametrize("place", ["disk", "hdfs", "gcs"], indirect=True)
def test_no_failed_call_lets_a_save_replace_another_table(place):
    save(place, 1)
    before = place.contents()

    def is_refused():
        with pytest.raises(tf_ps.TableError, match="holds a base of table 't'"):
            save(place, 2, table="other")

    for attempt in place.each_failure("refused"):
        attempt(is_refused)
        assert place.contents() == before


@pytest.mark.parametrize("place", slow("hdfs"), indirect=True)
def test_a_save_survives_a_second_outage_while_hdfs_has_only_the_spare(place):
    def has_spare():
        return not os.path.exists(f"{os.environ['JAVA_HOME']}/{name}/_manifest.json")

    name, gaps = place.url.rpartition("/")[2], 0
    for first in place.each_failure("outage"):
        save(place, 1)
        first(lambda: save(place, 2))
        if has_spare() and not gaps:
            gaps += 1
            for second in place.each_failure("outage"):
                second(lambda: save(place, 3))
                assert saved(place) in (1, 3)
    assert gaps


@pytest.mark.parametrize("place", ["disk", *LOCKLESS], indirect=True)
@pytest.mark.parametrize("failure", ["refused", "outage"])
def test_a_delete_that_was_cut_short_can_be_finished_and_spares_other_files(place, failure):
    for name, data in {**USERS, "inner/file": b"3"}.items():
        place.write(name, data)
    before, folder = place.contents(), Folder(place.url, place.options)
    for attempt in place.each_failure(failure):
        save(place, 1)
        attempt(folder.delete)
        folder.delete()
        assert place.contents() == before
    assert folder.names() == sorted(["inner", *USERS])


@pytest.mark.parametrize("place", LOCKLESS, indirect=True)
@pytest.mark.parametrize("save_id", ["", "0123456789abcdef"], ids=["own ids", "one id"])
def test_a_save_in_the_middle_of_another_leaves_one_whole(place, calls, save_id):
    for number in itertools.count():
        save(place, 0)
        assert not unlisted(place)
        with calls.before(number, lambda: save(place, 2, save_id)) as interrupted:
            is_saved = tries(place, 1, save_id)
        assert saved(place) in ({1, 2} if is_saved else {2})
        if not interrupted:
            break


@pytest.mark.parametrize("place", slow("hdfs"), indirect=True)
def test_two_saves_that_overlap_anywhere_leave_one_whole(place, calls):
    def overlap(first_pause, second_pause):
        paused, go_on, second = threading.Event(), threading.Event(), []

        def other():
            with calls.before(second_pause, lambda: (paused.set(), go_on.wait())) as waited:
                is_saved = tries(place, 2)
            paused.set()
            return is_saved, bool(waited)

        save(place, 0)
        with calls.before(first_pause, lambda: (second.append(pool.submit(other)), paused.wait())):
            is_saved = tries(place, 1)
        go_on.set()
        if not second:
            return None
        assert saved(place) in {1 if is_saved else None, 2 if second[0].result()[0] else None}
        return second[0].result()[1]

    with ThreadPoolExecutor(1) as pool:
        for first in itertools.count():
            for second in itertools.count():
                if not (waited := overlap(first, second)):
                    break
            if waited is None:
                break


@pytest.mark.parametrize("place", LOCKLESS, indirect=True)
def test_a_delete_in_the_middle_of_a_save_leaves_all_of_it_or_no_manifest(place, calls):
    place.write("notes.txt")
    folder = Folder(place.url, place.options)
    for number in itertools.count():
        with calls.before(number, folder.delete) as interrupted:
            tries(place, 1)
        assert not folder.has_manifest() or saved(place) == 1
        folder.delete()
        if not interrupted:
            break


@pytest.mark.parametrize("place", LOCKLESS, indirect=True)
def test_an_answer_is_from_one_save_though_another_replaces_it(place, calls):
    for number in itertools.count():
        save(place, 1)
        with calls.before(number, lambda: save(place, 2)) as interrupted:
            assert saved(place) in (1, 2)
        if not interrupted:
            break


@pytest.mark.parametrize("place", ["disk"], indirect=True)
@pytest.mark.parametrize("change", ["save", "delete"])
def test_a_reader_keeps_its_files_and_holds_up_no_other_reader(place, nfs, change):
    save(place, 1)
    folder = Folder(place.url)
    with ThreadPoolExecutor() as pool:
        with folder.reading() as manifest:
            changing = pool.submit(
                {"save": lambda: save(place, 2), "delete": folder.delete}[change]
            )
            wait_until(lambda: folder._current() != manifest)
            assert change == "delete" or saved(place) == 2
            assert not wait([changing], 0.1).done
            assert all(os.path.exists(folder.file(part.name)) for part in manifest.parts)
        changing.result()
    assert not unlisted(place) if change == "save" else not os.path.exists(place.url)


@pytest.mark.parametrize("place", ["disk"], indirect=True)
def test_reading_writes_nothing(place):
    save(place, 1)
    os.utime(place.url, (0, 0))
    os.chmod(place.url, 0o555)
    assert saved(place) == 1 and os.stat(place.url).st_mtime == 0
    os.chmod(place.url, 0o755)


@pytest.mark.parametrize("place", ["disk"], indirect=True)
def test_saves_from_several_nfs_hosts_take_turns(place, nfs):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda show: save(place, show), range(24)))
    assert saved(place) in range(24) and not unlisted(place)


def test_a_table_is_saved_and_opened(place):
    here = {"storage_options": place.options, "cluster": tf_ps.embedded()}
    table = tf_ps.Table("t", 2, **here)
    for key in (1, 2):
        table.push([key], np.ones((1, 2)))
        table.save(place.url)
    assert tf_ps.Table.open(place.url, **here).rows().equals(table.rows())


@pytest.mark.parametrize("count", [1, 7, 500, 5000])
def test_the_most_shown_rows_are_found_without_copying_them_for_each_block(count, monkeypatch):
    rows = np.zeros(4000, DTYPE)
    rows["key"], rows["show"] = np.arange(4000)[::-1], np.arange(4000) // 3
    copied, concatenate = [], np.concatenate
    monkeypatch.setattr(
        np, "concatenate", lambda pieces: copied.extend(map(len, pieces)) or concatenate(pieces)
    )
    found = most_shown(np.split(rows, 400), DTYPE, count, Selection())
    assert found["key"].tolist() == [*rows["key"][np.lexsort((rows["key"], -rows["show"]))]][:count]
    assert 0 < sum(copied) <= 3 * len(rows)


@pytest.mark.parametrize("place", ["gcs"], indirect=True)
def test_a_bucket_that_allows_no_deletion_can_be_saved_to(place, monkeypatch):
    def refuse(*_):
        raise PermissionError("no deletion")

    monkeypatch.setattr("tf_ps.storage.gcs.Gcs.delete_file", refuse)
    save(place, 1)
    assert saved(place) == 1


def test_a_folder_that_takes_no_lock_file_is_refused_by_name(tmp_path):
    (tmp_path / ".tf_ps.lock").symlink_to("absent/file")
    with pytest.raises(OSError, match=f"Cannot write to {tmp_path}: "):
        Folder(tmp_path).delete()
