import shutil

import numpy as np
import pytest

import tf_ps
from tests.online.jobs import bits, job_keys, metrics, write_job
from tf_ps.online.slot_change import Columns, carried

HOOKS = """
import numpy as np, tf_ps

class Predict(tf_ps.online.Hooks):
    def on_start(self, at):
        layout = self.trainer._sources["data"].layout
        x, _ = next(iter(tf_ps.data.read({logs!r} + "/20240502/1600", layout, batch_size=100)))
        np.save({saved!r}, [phase.model(x, training=False) for phase in self.trainer.phases])
        if {stops}:
            self.trainer.stop()
"""


def start(folder, logs, finished=None, stops=True, **changes):
    """Both phases' predictions on old data, before any training."""
    folder.mkdir()
    if finished:
        shutil.copytree(finished, folder / "output")
    saved = str(folder / "predictions.npy")
    (folder / "hooks.py").write_text(HOOKS.format(logs=str(logs), saved=saved, stops=stops))
    keys = job_keys(logs, days=3, hooks=["hooks.py:Predict"], **changes)
    tf_ps.online.run(write_job(folder, keys))
    return np.load(saved)


@pytest.fixture(scope="module")
def unchanged(logs, finished, tmp_path_factory):
    return start(tmp_path_factory.mktemp("slots") / "same", logs, finished)


@pytest.mark.slow
def test_added_and_reordered_slots_leave_predictions_as_they_were(
    logs, finished, unchanged, tmp_path
):
    slots = ["site", "spare", "user", "item"]
    changed = start(tmp_path / "job", logs, finished, stops=False, slots=slots)
    assert unchanged.std() > 0.01
    np.testing.assert_allclose(changed, unchanged, atol=1e-6)  # the sums are in another order

    # The job goes on, the new slot learns, and serving takes up the new network.
    output = tmp_path / "job/output"
    assert [line["auc"] > 0.7 for line in metrics(output)[6:]] == [True] * 3
    follower = tf_ps.online.Follower(output)
    follower.step()
    assert follower.tables["features"].stats()["rows_by_slot"][3] == 3
    *_, network, weights = tf_ps.online.ServingModel(follower)._current
    assert network.model.embed.features.slots[:4] == tuple(slots)
    assert np.abs(weights[3][4:8]).max() > 0


@pytest.mark.slow
def test_another_job_can_start_from_a_checkpoint_with_other_slots(
    logs, finished, unchanged, tmp_path
):
    origin = {"path": str(finished / "20240503/0"), "tables": "features"}
    tables = {"features": {"dim": 2, "optimizer": "adam"}, "new": {"dim": 3}}
    phases = job_keys(logs)["phases"]
    for phase in phases:
        phase["network"]["table"] = "features"
    options = dict(start_from=origin, slots=["item", "user", "site"], tables=tables, phases=phases)
    np.testing.assert_allclose(start(tmp_path / "job", logs, **options), unchanged, atol=1e-6)
    assert list(bits(tmp_path / "job/output")) == ["20240501/0", "20240501/base"]


def test_blocks_move_by_name_and_those_of_removed_slots_go():
    old, new = Columns(["a", "b", "c"], ["x", "y"]), Columns(["c", "d", "a"], ["y"])
    moved = carried(np.arange(8.0), old, np.full(7, -1.0), new)
    assert moved.tolist() == [4, 5, -1, -1, 0, 1, 7]
    assert carried(np.arange(8.0), old, np.zeros(10), new) is None  # blocks of another width
    assert carried(np.zeros((8, 2)), old, np.zeros((7, 3)), new) is None


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"shared": {"top": [5]}}, r"'join' does not fit .* \(6, 5\), not \(6, 4\)\. .* rename"),
        ({"slots": ["user", "ittem"]}, "slots: The data has no slot 'ittem'. Its slots are: user"),
        ({"tables": {"features": {"dim": 2, "optimizer": "sgd"}}}, "another schema for table"),
    ],
)
def test_other_changes_are_refused_and_leave_the_output_alone(
    logs, finished, tmp_path, changes, problem
):
    with pytest.raises(ValueError, match=problem):
        start(tmp_path / "job", logs, finished, **changes)
    assert bits(tmp_path / "job/output") == bits(finished)
