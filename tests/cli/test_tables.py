import json

import numpy as np
import pytest
from click.testing import CliRunner

import tf_ps
from tests import paddle_recordings as paddle
from tests.support import everything, run_cli
from tf_ps.cli.tables import tables


def run(*arguments, **options):
    done = CliRunner().invoke(
        tables, [*map(str, arguments), "--json"], catch_exceptions=False, **options
    )
    return json.loads(done.stdout) if done.exit_code == 0 else None


@pytest.fixture
def table(on_servers, monkeypatch):
    cluster = on_servers(2)
    table = tf_ps.Table("ads", 2, retention=tf_ps.Retention(min_score=0.15))
    table.push([1, 2, 2**64 - 1], np.ones((3, 2)), show=[1, 5, 9])
    table.flush()
    monkeypatch.setenv("TF_PS_SERVERS", ",".join(cluster.addresses))
    return table


@pytest.mark.parametrize("where", ["servers", "checkpoint"])
def test_a_table_is_inspected_and_maintained_alike_live_and_saved(table, tmp_path, where):
    target = "ads" if where == "servers" else run("save", "ads", tmp_path)["path"]
    assert run("list", *[target] * (where != "servers"))[0]["rows"] == 3
    assert run("stats", target)["show"] == 15
    assert [row["key"] for row in run("top", target, "-n2")] == [2**64 - 1, 2]
    assert run("lookup", target, 2, 7, 2**64 - 1) == table.rows([2, 2**64 - 1]).to_pylist()
    assert run("remove", target, 7, 8) == {"removed": 0}
    assert run("shrink", target) == {"evicted": 1, "rows": 2}
    assert run("clear", target, input="n\n") is None
    assert run("stats", target)["rows"] == 2
    assert run("remove", target, 7, 2**64 - 1) == {"removed": 1}
    assert [row["key"] for row in run("top", target)] == [2]
    run("clear", target, "--yes")
    assert run("stats", target)["rows"] == 0


def test_purge_names_the_servers(table):
    assert run("purge") == {"purged": list(table.cluster.addresses)}


def test_checkpoints_and_exports_go_round(table, tmp_path):
    run("save", "ads", tmp_path / "checkpoint")
    run("load", "copy", tmp_path / "checkpoint")
    assert everything(tf_ps.Table.attach("copy")) == everything(table)
    run("save-base", "ads", tmp_path / "base")
    table.shrink()
    table.push([3], [[1, 1]])
    table.flush()
    assert run("save-delta", "ads", tmp_path / "delta")["rows"] == 1
    run("apply", "serving", tmp_path / "base", tmp_path / "delta")
    assert tf_ps.Table.attach("serving").rows()["weights"] == table.rows()["weights"]
    assert run("save-hot", "ads", tmp_path / "hot", "-n1")["rows"] == 1
    run("drop", "copy", "--yes")
    assert run("clear", "--all", "--yes") == {"cleared": ["ads", "serving"]}
    assert len(table) == 0


def test_a_paddle_table_converts_to_a_checkpoint(tmp_path):
    record = paddle.recording("ps_adam")
    source = paddle.GOLDEN / "paddle_saved_table" / f"{record['table_id']:03d}"
    run("convert", source, tmp_path, "--dim=3", "--rule=adam")
    imported = paddle.table_like(record["config"])
    imported.load_paddle(source)
    assert everything(tf_ps.Table.open(tmp_path)) == everything(imported)


def test_text_output_and_mistakes(table):
    header, first, *_ = run_cli("tables", "top", "ads").stdout.splitlines()
    assert (header.split()[:2], first.split()[:2]) == (["key", "show"], [str(2**64 - 1), "9"])
    done = run_cli("tables", "stats", "adz", check=False)
    assert done.returncode == 1
    assert "no table 'adz'" in done.stderr
