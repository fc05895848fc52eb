"""What the commands delete in their output folders."""

import functools
import shutil

import numpy as np
import pytest

import tf_ps
from tests.support import everything
from tf_ps.models import click_model
from tf_ps.models.click_model import ClickModel
from tf_ps.word2vec.checkpoint import Checkpoint, Position


def checkpoints_in(folder):
    return {manifest.parent for manifest in folder.glob("tables/*/*/*/_manifest.json")}


def test_a_saved_model_deletes_the_rows_of_the_one_that_it_replaces_and_no_others(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(
        click_model, "Snapshots", functools.partial(tf_ps.Snapshots, inline_bytes=0)
    )
    monkeypatch.setenv("TF_PS_SNAPSHOTS", "")
    (tmp_path / "log.csv").write_text("click,a\n1,x\n0,y\n")
    layout, out = tf_ps.data.detect(tmp_path / "log.csv"), tmp_path / "out"

    def model_on(name):
        model = ClickModel.build(layout, tf_ps.Table(name, 2, wide=True), [], 0.1)
        model.model(next(iter(tf_ps.data.read(tmp_path / "log.csv", layout, batch_size=2)))[0])
        model.table.assign([7], np.ones((1, 3)))
        return model

    model_on("t").save(out)
    shutil.move(out / "model.keras", out / "best.keras")
    kept = checkpoints_in(out)
    for model in [model_on("t")] * 2 + [model_on("other")]:
        model.save(out)
        assert len(checkpoints_in(out)) == 2 and kept < checkpoints_in(out)
    assert len(list(out.glob("tables/*/*"))) == 2

    shutil.copytree(out, tmp_path / "copy")
    model.save(tmp_path / "copy")
    assert len(checkpoints_in(tmp_path / "copy")) == 2
    assert everything(ClickModel.load(out).table) == everything(model.table)


def test_a_word2vec_checkpoint_whose_record_is_missing_keeps_its_rows(tmp_path):
    (tmp_path / "words.txt").write_text("a 2\nb 1\n")
    vocabulary = tf_ps.data.Vocabulary.load(tmp_path / "words.txt")
    table, checkpoint = tf_ps.Table("t", 2), Checkpoint(str(tmp_path / "run"))
    table.assign([7], [[1, 2]])
    checkpoint.save(Position(), {}, vocabulary, {"embedding": table})
    (tmp_path / "run" / "run.json").unlink()
    with pytest.raises(ValueError, match="holds trained rows"):
        checkpoint.save(Position(), {}, vocabulary, {"embedding": tf_ps.Table("t", 2)})
    assert len(tf_ps.Table.open(tmp_path / "run" / "embedding-0")) == 1
