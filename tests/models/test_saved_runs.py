"""What the commands delete in their output folders."""

import functools
import shutil

import numpy as np
import pytest

import tf_ps
from tests.support import everything
from tf_ps.config.recipe import Recipe
from tf_ps.models.runs import building, model_folder
from tf_ps.models.runs.model_folder import ModelFolder
from tf_ps.word2vec.checkpoint import Checkpoint, Position


def checkpoints_in(folder):
    return {manifest.parent for manifest in folder.glob("tables/*/*/*/_manifest.json")}


def test_a_saved_model_deletes_the_rows_of_the_one_that_it_replaces_and_no_others(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(
        model_folder, "Snapshots", functools.partial(tf_ps.Snapshots, inline_bytes=0)
    )
    (tmp_path / "log.csv").write_text("click,a,b\n1,x,x\n0,y,y\n")
    layout, out = tf_ps.data.detect(tmp_path / "log.csv"), tmp_path / "out"

    def model_on(name):
        recipe = Recipe(table=name, dim=2, column_dim={"b": 1}, tower=[])
        model = building.build(recipe, layout, tf_ps.embedded(), None)
        for table in model.tables:
            table.assign([7], np.ones((1, 1 + table.dim)))
        return model

    ModelFolder(out).save(model_on("t"), {})
    shutil.move(out / "model.keras", out / "best.keras")
    kept = checkpoints_in(out)
    for model in [model_on("t")] * 2 + [model_on("other")]:
        ModelFolder(out).save(model, {})
        assert len(checkpoints_in(out)) == 4 and kept < checkpoints_in(out)
    assert len(list(out.glob("tables/*/*"))) == 4

    shutil.copytree(out, tmp_path / "copy")
    ModelFolder(tmp_path / "copy").save(model, {})
    assert len(checkpoints_in(tmp_path / "copy")) == 4
    loaded = ModelFolder(out).load()
    assert list(map(everything, loaded.tables)) == list(map(everything, model.tables))

    shutil.copytree(out, tmp_path / "backup")
    for part in out.glob("tables/**/*.parquet"):
        part.write_bytes(b"not the backup's")
    loaded = ModelFolder(tmp_path / "backup").load()
    assert list(map(everything, loaded.tables)) == list(map(everything, model.tables))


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
