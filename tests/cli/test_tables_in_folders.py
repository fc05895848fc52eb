"""`tf-ps tables` with raw values, on a model folder and on an online job's output."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import yaml
from click.testing import CliRunner

import tf_ps
from tests.online.jobs import write_job, write_pass
from tests.support import everything, files_with, run_python
from tf_ps.cli.tables import tables
from tf_ps.data import Column, Layout, keys_of
from tf_ps.online.output.lock import locked
from tf_ps.releases.store import Store
from tf_ps.storage.folder import Folder
from tf_ps.storage.saved_rows import SavedRows
from tf_ps.table import keras_file
from tf_ps.table.dense import is_dense

LAYOUT = Layout("csv", [Column("user"), Column("item"), Column("seen", key_space="item")])
OLD_JOB = Path(__file__).parents[1] / "formats" / "online-v1"
IDS = np.arange(190, 200)


def invoke(*arguments):
    return CliRunner().invoke(tables, [*map(str, arguments), "--json"], catch_exceptions=False)


def run(*arguments):
    done = invoke(*arguments)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def bytes_of(row):
    return np.float32(row["weights"]).tobytes()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def load(folder):
    return keras.models.load_model(folder / "model.keras")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A trained model, with the users inside its file and the items beside it."""
    folder = tmp_path_factory.mktemp("model")
    beside = tf_ps.Snapshots(inline_bytes=0, directory=str(folder / "tables"))
    own = {"user": tf_ps.Table("users", 3), "item": tf_ps.Table("items", 4, snapshots=beside)}
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in own}
    features = {name: tf_ps.Feature(table) for name, table in own.items()}
    vectors = tf_ps.layers.EmbeddingCollection(features, concatenate=True)(inputs)
    model = tf_ps.Model(inputs, keras.layers.Dense(1)(vectors))
    model.compile("adam", "mse")
    x = {name: keys_of(name, IDS, LAYOUT).view(np.int64) for name in own}
    model.fit(x, IDS[:, None] % 2, verbose=0)
    model.save(folder / "model.keras")
    (folder / "layout.json").write_text(LAYOUT.to_json())
    return folder


@pytest.fixture
def model(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "model"))


def test_a_raw_value_is_found_in_whichever_table_has_it(model):
    done = invoke("lookup", model, "seen=196.0", "user=5", "user=196")
    rows, saved = json.loads(done.stdout), {table.name: table for table in load(model).tables}
    assert [(row["value"], row["table"]) for row in rows] == [
        ("seen=196.0", "items"),
        ("user=196", "users"),
    ]
    assert done.stderr == "user=5 has no row.\n"
    for row, column in zip(rows, ("item", "user"), strict=True):
        assert [row["weights"]] == saved[row["table"]].lookup(keys_of(column, [196])).tolist()


def test_the_other_commands_take_one_of_a_models_tables(model, tmp_path):
    assert {each["name"]: each["dim"] for each in run("list", model)} == {"users": 3, "items": 4}
    assert run("stats", model, "--table=users")["rows"] == 10
    assert len(run("top", model, "--table=items", "-n3")) == 3
    assert run("save-base", model, tmp_path / "base", "--table=users")["rows"] == 10
    run("clear", model, "--table=users", "--yes")
    assert {table.name: len(table) for table in load(model).tables} == {"users": 0, "items": 10}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stats"], "Choose one with --table"),
        (["stats", "--table=ads"], "has no table 'ads'. Its tables are"),
        (["remove", "196"], "196 may mean something else in each of the tables"),
        (["remove", "user=196", "bob"], "'bob' is neither a key nor a column"),
        (["remove", "user=196", "item= "], "Give a value after item="),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(model, arguments, message):
    before = contents(model)
    done = invoke(arguments[0], model, *arguments[1:])
    assert done.exit_code == 2 and message in done.stderr
    assert contents(model) == before


def test_a_model_loses_the_rows_and_their_bytes_and_nothing_else(original, model):
    names, untouched = ("user=196", "item=191"), contents(original)
    rows, expected = run("lookup", model, *names), load(model)
    (series,) = model.glob("tables/*/*/*")
    shutil.copytree(series, series.with_name("0" * 20))  # as a killed save leaves it
    assert [len(files_with(model, bytes_of(row))) for row in rows] == [1, 2]

    done = invoke("remove", model, *names, "user=5")
    assert json.loads(done.stdout) == {"removed": 2}
    assert "Removed user=196 from table 'users'" in done.stderr and "user=5 has no" in done.stderr
    for row in rows:
        assert not files_with(model, bytes_of(row))
        assert not files_with(model, np.uint64(row["key"]).tobytes())
    assert run("remove", model, *names) == {"removed": 0}
    assert contents(original) == untouched

    edited = load(model)
    for table, other in zip(expected.tables, edited.tables, strict=True):
        assert table.remove([row["key"] for row in rows]) == 1
        assert everything(table) == everything(other)
    dense = [[*each.layers[-1].weights, *each.optimizer.variables] for each in (expected, edited)]
    for one, other in zip(*dense, strict=True):
        np.testing.assert_array_equal(one, other)
    assert edited.optimizer.iterations == 1


@pytest.mark.parametrize("fault", ["full disk", "a training run saves"])
def test_a_model_whose_removal_fails_stays_whole(original, model, monkeypatch, fault):
    copy = shutil.copyfileobj

    def disturbed(source, sink, *size):
        if str(getattr(source, "name", "")).endswith("new.keras"):
            if fault == "full disk":
                raise OSError(28, "No space left on device")
            shutil.copy(original / "model.keras", model / "next.keras")
            (model / "next.keras").rename(model / "model.keras")
        return copy(source, sink, *size)

    before = contents(model)
    monkeypatch.setattr(keras_file.shutil, "copyfileobj", disturbed)
    with pytest.raises((OSError, tf_ps.TableError), match=r"No space left|saved again meanwhile"):
        invoke("remove", model, "user=196")
    assert contents(model) == before


def test_rows_that_lie_outside_a_models_folder_are_read_but_not_changed(model):
    shutil.rmtree(model / "tables")
    assert len(run("lookup", model, "item=196")) == 1
    with pytest.raises(tf_ps.TableError, match="outside its folder"):
        invoke("remove", model, "item=196")


def test_on_servers_values_have_the_layers_keys_or_a_layouts(on_servers, model):
    servers = "--servers=" + ",".join(on_servers(2).addresses)
    table = tf_ps.Table("t", 1)
    table.assign(keys_of("item", [7, 8]), [[7], [8]])
    assert run("lookup", "t", "item=7", "seen=7", servers)[0]["weights"] == [7]
    assert run("remove", "t", "seen=7", servers) == {"removed": 0}
    for value, layout in ((7, model), (8, model / "layout.json")):
        assert run("remove", "t", f"seen={value}", "--layout", layout, servers) == {"removed": 1}
    assert len(table) == 0


def test_keys_need_no_tensorflow_in_any_folder(model, tmp_path):
    output = shutil.copytree(OLD_JOB / "output", tmp_path / "output")
    code = """
        import sys
        sys.modules["tensorflow"] = sys.modules["keras"] = None
        from tf_ps.cli.main import commands
        for arguments in (["remove", sys.argv[1], sys.argv[2], "--table=users"],
                          ["remove", sys.argv[3], "5"], ["list", *sys.argv[1::2]]):
            commands(["tables", *arguments, "--json"], standalone_mode=False)
    """
    printed = run_python(code, model, keys_of("user", [196])[0], output).stdout.splitlines()
    first, second, listed = map(json.loads, printed)
    assert (first, second) == ({"removed": 1}, {"removed": 0})
    assert {each["name"] for each in listed} == {"users", "items", "features"}


def test_a_towers_table_is_told_from_a_sparse_one_like_it(tmp_path):
    table = tf_ps.Table("t", 256, initializer="zeros", padding_id=None)
    table.assign([0, 1], np.ones((2, 256)))
    table.save(tmp_path)
    assert not is_dense(SavedRows(Folder(tmp_path)))
    assert is_dense(SavedRows(Folder(OLD_JOB.parent / "dense_v1")))


@pytest.fixture
def job(tmp_path):
    """The first release's, stopped after its second pass."""
    return Path(shutil.copytree(OLD_JOB, tmp_path / "job"))


@pytest.mark.parametrize("inside", ["", "20240501/2", "20240501/2/000", "20240501/base/000"])
def test_nothing_in_an_output_changes_while_its_trainer_runs(job, inside):
    with locked(Store(job / "output", None)):
        before = contents(job)
        assert run("stats", job / "output" / inside)["rows"] >= 0
        for command in (["remove", "user=v20"], ["shrink"]):
            with pytest.raises(tf_ps.TableError, match="Stop the job with SIGTERM"):
                invoke(command[0], job / "output" / inside, *command[1:])
        assert contents(job) == before


@pytest.mark.slow
def test_a_job_goes_on_without_a_user_and_its_follower_forgets_them(job):
    output = job / "output"
    follower = tf_ps.online.Follower(output)
    while follower.step():
        pass
    serving = follower.tables["features"]
    users = [f"v{number}" for number in range(40)]
    user = next(u for u in users if len(serving.rows(keys_of("user", [u]))))
    (row,) = run("lookup", output, f"user={user}")
    assert run("remove", output, f"user={user}") == {"removed": 1}
    assert run("lookup", output, f"user={user}") == []
    assert not files_with(output / "20240501" / "2", bytes_of(row))

    log = write_pass(job / "logs", 0, 3) / "part.csv"
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join(line for line in lines if line.split(",")[1] != user))
    tf_ps.online.run(write_job(job, yaml.safe_load((job / "job.yaml").read_text())))
    assert not (output / "20240501" / "2").exists()  # the job still took it for its own
    assert Folder(output / "20240501/delta-3/000").manifest().kind == "delta"
    (output / "xbox_base_done.txt").write_text((OLD_JOB / "output/xbox_base_done.txt").read_text())
    assert len(serving.rows([row["key"]])) == 1
    assert follower.step().release == "20240501/delta-3"
    assert len(serving.rows([row["key"]])) == 0

    releases = [path for path in output.glob("20240501/*") if not path.name.isdigit()]
    assert sum(run("remove", path, f"user={user}")["removed"] for path in releases) > 0
    assert not any(run("lookup", path, f"user={user}") for path in releases)
    fresh = tf_ps.online.Follower(output)
    while fresh.step():
        pass
    assert fresh.tables["features"].rows().equals(serving.rows())
