import copy
import re
from dataclasses import replace

import pytest

import tf_ps
from tests.online.jobs import job_keys, write_job
from tests.support import run_cli, run_python
from tf_ps.online import building
from tf_ps.online.building import check_code
from tf_ps.online.config.job_file import JobFile

PSLIB = """
server_param { downpour_server_param {
  service_param { server_thread_num: 12 }
  downpour_table_param {
    table_id: 0  table_class: "DownpourSparseTable"  shard_num: 1950  type: PS_SPARSE_TABLE
    accessor {
      accessor_class: "DownpourCtrAccessor"  # a comment
      sparse_sgd_param {
        learning_rate: 0.04  initial_g2sum: 2  initial_range: 1e-3
        weight_bounds: -10.0  weight_bounds: 10.0
      }
      fea_dim: 12  embedx_dim: 9  embedx_threshold: 5
      downpour_accessor_param {
        nonclk_coeff: 0.2  click_coeff: 1  base_threshold: 1.25  delta_threshold: 0.5
        delta_keep_days: 15  show_click_decay_rate: 0.9  delete_threshold: 0.7
        delete_after_unseen_days: 29.0
      }
      table_accessor_save_param { param: 1  converter: "(a | b)" }
    }
  }
  downpour_table_param { table_id: 1  type: PS_DENSE_TABLE  accessor { fea_dim: 100 } }
} }
fs_client_param { uri: "afs://store"  passwd: "not-to-be-shown" }
"""
ONE_PS = """
downpour_server_param {
  downpour_table_param { table_id: 3  type: PS_SPARSE_TABLE }
  downpour_table_param: <
    table_id: 4
    accessor {
      embed_sgd_param { name: "StdAdaGradSGDRule"  adagrad { initial_range: 0.5 } }
      embedx_sgd_param {
        name: 'SparseAdamSGDRule'  adam { beta1_decay_rate: 0.8f  weight_bounds: [-1, 1] }
      }
      ctr_accessor_param { show_scale: false  zero_init: false }
    }
  >
}
"""


def changed(keys, path, value):
    keys = inner = copy.deepcopy(keys)
    *parents, last = (int(part) if part.isdecimal() else part for part in path.split("."))
    for part in parents:
        inner = inner[part]
    if value is ...:
        del inner[last]
    else:
        inner[last] = value
    return keys


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("output", ..., "output: is missing. Add it"),
        ("outptu", "x", "outptu: is not a key. Did you mean `output`?"),
        ("data.root", ..., "data.root: is missing"),
        ("data.lable", "y", "data.lable: is not a key. Did you mean `label`?"),
        ("data.format", "xls", "data.format: must be 'criteo', 'csv',"),
        (
            "data.template",
            "%Y%m%d",
            "data.template: 20240501 pass 1 and 20240501 pass 2 would both",
        ),
        ("schedule.start", "May", "schedule: `start` must be a day such as 20240501"),
        (
            "schedule.split_minutes",
            0,
            "split_minutes: must be greater than or equal to 1, but is 0",
        ),
        ("late", {"then": "skip"}, "late: `then` is 'skip', so give the seconds to wait"),
        ("publish", 6, "publish: must be keys with values, indented under it, but is 6"),
        ("publish.every", True, "publish.every: must be a valid integer, but is True"),
        ("slots", ["a", "a"], "slots: has 'a' twice"),
        ("tables.features.dim", ..., "tables.features.dim: is missing"),
        ("tables.features.dims", 3, "tables.features.dims: is not a key. Did you mean `dim`?"),
        ("tables.features.wide", False, "tables.features.wide: must be true"),
        ("tables.features.optimizer", "lion", "features: in `optimizer`, A table cannot run"),
        ("tables.features.optimizer", {"type": "sgd", "lr": 1}, "`lr` is not a key. Use one of: l"),
        ("tables.features.retention", {"decay": 2}, "in `retention`, `decay` must be finite and"),
        ("tables.features.admission", {"type": "count"}, "in `admission`, `shows` is missing"),
        (
            "tables.features",
            {"dim": 2, "counts": False},
            "phases[0].network.cvm: needs the counts that table 'features' does not keep",
        ),
        ("tables.other", {"dim": 1}, "phases[0].network.table: is missing. Name one of: features"),
        ("phases", [], "phases: must have at least one entry"),
        ("phases.1.name", "Join", "phases[1].name: 'Join' is an earlier phase's too"),
        ("phases.1.name", "../x", "phases[1].name: must be letters, digits"),
        ("phases.0.data", "nope", "phases[0].data: `data` has no 'nope'"),
        ("phases.0.network.cmv", True, "phases[0].network.cmv: is not a key. Did you mean `cvm`?"),
        ("phases.0.network.tower", [8, "tip"], "tower: `shared` has no 'tip'. Did you mean `top`?"),
        ("phases.1.network.tower", ["top"], "[1].network.tower: gives 'top' another input than"),
        ("phases.0.network.tower", [0], "tower[0]: must be greater than or equal to 1"),
        ("phases.0.network.function", "a.py:b", "network: `function` builds the network, so move"),
        ("phases.0.update_tables", ["x"], "phases[0].update_tables: `tables` has no 'x'"),
        (
            "phases",
            [{"name": "a"}, {"name": "b", "network": {"cvm": True}}],
            "[1].network.cvm: would",
        ),
        ("phases.0.optimizer", "adamm", "phases[0].optimizer: Keras has no optimiser 'adamm'"),
        ("phases.0.optimizer", {"type": "adam", "rate": 1}, "phases[0].optimizer: Argument"),
        (
            "phases.0.network",
            {"function": "build"},
            "function: must be FILE.py:NAME or MODULE:NAME",
        ),
        ("phases.0.network", {"function": "no.py:f"}, "no.py does not exist. Paths are relative"),
        (
            "phases.0.network",
            {"function": "shlex:quote", "arguments": {"width": 3}},
            "function: shlex:quote must accept the call (parts, width=...): got an unexpected",
        ),
        ("hooks", ["shlex:quote"], "hooks[0]: shlex:quote must accept the call (): missing a"),
        ("hooks", ["json:Nothing"], "hooks[0]: json has no function or class `Nothing`"),
    ],
)
def test_a_mistake_is_named_with_its_key_and_its_fix(path, value, message, tmp_path):
    job = write_job(tmp_path, changed(job_keys("logs"), path, value))
    with pytest.raises(ValueError, match=f"^{job}, .*{re.escape(message)}"):
        tf_ps.online.run(job)
    assert list(tmp_path.iterdir()) == [job]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no keys"),
        ("seed: 1\nseed: 2", "line 2: `seed` is there twice. Remove one"),
        ("data:\n  template: %Y", "line 2: .* in quotes"),
        ("seed: !!python/object/apply:os.getpid []", "line 1: could not determine a constructor"),
        ("schedule: {start: 2024-02-30}", "schedule: `start` must be a day .* '2024-02-30'"),
    ],
)
def test_what_is_not_a_job_is_refused(text, message, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        JobFile.read(tmp_path / "job.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_written_job_is_valid_with_and_without_its_commented_keys(encoding, tmp_path):
    job = tmp_path / "job.yaml"
    run_cli("online", "--init", job)
    assert "exists" in run_cli("online", "--init", job, check=False).stderr
    text = job.read_text()
    job.write_text(text.replace("0.001", "1e-3"), encoding, newline="\r\n")
    check_code(file := JobFile.read(job))
    assert file.keys.phases[0].optimizer["learning_rate"] == 0.001
    (tmp_path / "fleet_desc.prototxt").write_text(PSLIB)
    job.write_text(re.sub(r"(?m)^( *)# ( *[a-z_]+:(?: |$))", r"\1\2", text))
    keys = JobFile.read(job).keys
    assert keys.late.timeout and keys.hooks and keys.phases[0].dump and keys.shared


def test_tiering_is_beside_the_file_and_reaches_a_table_that_exists(tmp_path, on_servers):
    tiering = {"memory_bytes": 1000, "directory": "cold"}
    job = JobFile.read(
        write_job(tmp_path, changed(job_keys("logs"), "tables.features.tiering", tiering))
    )
    settings = job.keys.tables["features"].settings(0)
    assert settings.tiering == tf_ps.Tiering(1000, tmp_path / "cold")
    on_servers(1)
    for each in (replace(settings, tiering=None), settings, replace(settings, tiering=None)):
        building._table("features", each)
        assert bool(tf_ps.Table.attach("features").tiering) == bool(each.tiering)


def test_a_section_without_keys_has_its_defaults(tmp_path):
    keys = JobFile.read(write_job(tmp_path, job_keys("logs", publish=None, start_from=None))).keys
    assert (keys.publish.every, keys.start_from) == (6, None)


def test_the_command_reports_every_mistake_before_it_loads_tensorflow(tmp_path):
    job = write_job(tmp_path, job_keys("logs", seed=-1, checkpoint={"kep": 1}))
    code = "import sys; sys.modules['tensorflow'] = None; from tf_ps.cli.main import main; main()"
    done = run_python(code, "online", job, "--workers=2", check=False)
    assert done.returncode == 1
    assert re.findall(r"yaml, ([\w.]+):", done.stderr) == ["checkpoint.kep", "seed"]


def imported(tmp_path, text, **own):
    (tmp_path / "fleet.prototxt").write_text(text)
    tables = {"features": {"fleet_desc": "fleet.prototxt", **own}}
    file = JobFile.read(write_job(tmp_path, job_keys("logs", tables=tables)))
    return file.keys.tables["features"], file.notes


def test_a_pslib_fleet_desc_is_imported_with_a_list_of_what_is_not_used(tmp_path):
    keys, notes = imported(tmp_path, PSLIB, retention={"max_bytes": 1e9})
    settings = keys.settings(0)
    assert (settings.dim, settings.wide, settings.initializer.b) == (9, True, 1e-3)
    assert settings.effective_wide_optimizer == tf_ps.optimizers.ShowAdagrad(
        0.04, 2, bounds=(-10, 10)
    )
    assert (settings.admission.score, settings.score) == (5, tf_ps.Score(nonclick=0.2))
    assert settings.retention == tf_ps.Retention(
        decay=0.9, min_score=0.7, max_unseen_days=29, max_bytes=1e9
    )
    assert dict(keys.publish) == {"min_score": 1.25, "max_unseen_days": 15, "min_delta_score": 0.5}
    assert [re.search(r"use \S*?(\w+( \(.*\))?) of", note)[1] for note in notes] == [
        "service_param",
        "table_class (DownpourSparseTable)",
        "shard_num (1950)",
        "fea_dim (12)",
        "table_accessor_save_param",
        "downpour_table_param (table 1)",
        "fs_client_param",
    ]


def test_a_one_ps_table_is_chosen_by_its_id_and_has_an_optimiser_for_each_part(tmp_path):
    settings = imported(tmp_path, ONE_PS, table_id=4)[0].settings(0)
    assert settings.optimizer == tf_ps.optimizers.Adam(beta_1=0.8, epsilon=1e-8, bounds=(-1, 1))
    assert settings.effective_wide_optimizer == tf_ps.optimizers.ShowAdagrad(
        per_weight=True, per_show=False
    )
    assert (settings.wide_initializer.b, settings.retention.decay) == (0.5, 0.98)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ONE_PS, "has the sparse tables 3, 4. Give one as `table_id`"),
        (PSLIB[:300], "is not a prototxt file in UTF-8, at line"),
        ("trainer_param {}", "has no sparse `downpour_table_param`"),
        (PSLIB.replace("0.04", "fast"), "`learning_rate` must be a number, but is 'fast'"),
    ],
    ids=["ambiguous", "cut", "empty", "word"],
)
def test_a_fleet_desc_that_cannot_be_imported_is_refused(text, message, tmp_path):
    with pytest.raises(ValueError, match=f"tables.features.fleet_desc: .*{message}"):
        imported(tmp_path, text)
