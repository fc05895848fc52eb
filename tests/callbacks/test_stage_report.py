"""What the stage report counts, and whom it blames. benchmarks/bench_pipeline.py times it."""

import time
from collections import defaultdict

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import tf_ps
from benchmarks.delayed_server import delayed_server
from tests.jobs import wait_until
from tests.training.split_models import Calls, Uncut, assert_same, clicks, outcome, wide_deep
from tf_ps import Pipeline
from tf_ps.callbacks import StageReport, StopOnNaN
from tf_ps.callbacks.stage_times import summarise
from tf_ps.ops import meters

STAGES = ["read", "dedup", "pull", "fill", "copy to device", "tower", "copy back", "push"]
LONG = 0.15  # far above any stage of these models, on a loaded machine too
slow = pytest.mark.slow


def model_with(pipeline, kind=tf_ps.SplitModel, hook=None, **options):
    embed = tf_ps.layers.SparseEmbedding(tf_ps.Table("t", 4), "sum")
    tower = keras.Sequential([Calls(hook), keras.layers.Dense(1)])
    model = kind(embed, tower, pipeline=pipeline)
    model.compile("sgd", "mse", **options)
    return model


def batches(count):
    ids = np.array([[1, 2, 2], [3, 0, 1]])
    return tf.data.Dataset.from_tensors((ids, np.ones((2, 1), "float32"))).repeat(count)


def fit(model, data, *callbacks, **options):
    return model.fit(data, shuffle=False, verbose=0, callbacks=list(callbacks), **options)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: model_with(None), marks=slow),
        lambda: model_with(None, steps_per_execution=2),
        pytest.param(lambda: model_with(None, run_eagerly=True), marks=slow),
        lambda: model_with(Pipeline(0)),
        lambda: model_with(Pipeline(1), Uncut),
    ],
    ids=["plain", "several steps a call", "eager", "pipeline", "no split"],
)
def test_keys_bytes_and_examples_are_counted_without_validation(make, capsys):
    model, report = make(), StageReport()
    fit(model, batches(8), report, epochs=2, validation_data=batches(3))
    last = report.reports[1]
    assert (len(report.reports), last["steps"], last["keys_per_step"]) == (2, 8, 3)
    assert last["examples_per_s"] == pytest.approx(2000 / last["step_ms"])
    assert last["pulled_bytes_per_step"] == 3 * (8 + 4 * 4)
    assert last["pushed_bytes_per_step"] == 3 * (8 + 4 * 4 + 2 * 4)
    assert last["activation_bytes_per_step"] == 2 * 4 * 4 * (type(model) is not Uncut)
    assert [name for name in last["stages"] if name in STAGES] == STAGES
    busy = [
        "read",
        "dedup",
        "pull",
        "fill",
        "tower",
        "push",
    ]
    assert all(last["stages"][name]["ms"] > 0 for name in busy)
    is_timed = model.pipeline and type(model) is not Uncut
    assert last["stages"]["tower"]["source"] == ("measured" if is_timed else "derived")
    out, printed = capsys.readouterr()
    assert not out
    assert all(word in printed for word in (*STAGES, "waiting", "derived", last["verdict"]))


@pytest.mark.parametrize("pipeline", [pytest.param(None, marks=slow), Pipeline(2)], ids=str)
@pytest.mark.parametrize(
    "stage", [*(pytest.param(name, marks=slow) for name in ("read", "pull", "tower")), "push"]
)
def test_the_slow_stage_is_named(stage, pipeline):
    def wait(name):
        return lambda _: time.sleep(LONG * (name == stage))

    with (
        delayed_server(LONG * (stage == "pull"), 3 * LONG * (stage == "push")) as (address, _),
        tf_ps.connect(address),
    ):
        model, report = model_with(pipeline, hook=wait("tower")), StageReport(verbose=False)
        fit(model, batches(10).map(lambda x, y: (x, Calls(wait("read")).call(y))), report)
    assert report.reports[0]["bottleneck"] == stage
    assert report.reports[0]["verdict"].startswith(f"Bottleneck: {stage},")


def sums_of(native, stages, seconds):
    sums = {**native, "batches": 1, "seconds": seconds, "stage.steps": 1, "stage.waiting": 0.008}
    for name, spent in stages.items():
        sums |= {f"stage.{name}": spent, f"stage.{name}.calls": 1}
    return defaultdict(float, sums)


def test_stages_that_share_a_thread_outweigh_a_longer_one_that_has_its_own():
    native = {"dedup": 7e6, "pull": 6e6, "fill": 3e6, "fill_gradient": 5e6}
    stages = {"lookup": 0.017, "tower": 0.009, "update": 0.006}
    report = summarise(sums_of(native, stages, 0.017), "staged", "CPU")
    assert report["bottleneck"] == "dedup"
    assert report["threads_ms"] == pytest.approx(
        {"read": 0, "lookup": 17, "update": 6, "pushes": 0, "caller": 9}
    )


def test_each_thread_is_charged_with_the_ops_that_it_ran():
    """Two layers' lookups overlap, so their ops take longer than their stage."""
    native = {"dedup": 9e6, "pull": 6e6, "wait_for_push": 2e6, "fill": 3e6}
    native |= {"push": 1e6, "pushes_in_flight": 10e6}
    stages = {"lookup": 0.009, "tower": 0.002, "update": 0.002}
    report = summarise(sums_of(native, stages, 0.01), "staged", "CPU")
    assert (report["bottleneck"], report["stages"]["push"]["ms"]) == ("push", pytest.approx(10))
    assert report["stages"]["other CPU ops"]["ms"] == pytest.approx(1)
    expected = {"lookup": 9, "update": 2, "pushes": 10, "caller": 2, "read": 0}
    assert report["threads_ms"] == pytest.approx(expected)


def test_a_timed_stretch_of_a_graph_includes_what_no_result_waits_for():
    def work():
        tf.numpy_function(lambda: time.sleep(LONG), [], [])
        return tf.constant(7)

    before = meters.read()
    assert tf.function(lambda: meters.timed("step", work, examples=5), autograph=False)() == 7
    assert meters.read()["step"] - before["step"] >= LONG * 1e9
    assert meters.read()["examples"] - before["examples"] == 5


def test_a_push_is_timed_until_it_is_applied_and_no_longer():
    def in_flight():
        return meters.read()["pushes_in_flight"] / 1e9

    with delayed_server(0, LONG) as (address, _), tf_ps.connect(address):
        table, before = tf_ps.Table("t", 1), in_flight()
        table.push([1], [[1.0]])
        table.flush()
        assert in_flight() - before >= LONG
        wait_until(lambda: in_flight() == in_flight(), 60)


@slow
def test_the_report_changes_no_bit():
    results = []
    for callbacks in ([], [StageReport(verbose=False)]):
        model = wide_deep()
        model.compile("sgd", "bce")
        data = tf.data.Dataset.from_tensor_slices(clicks(48)).batch(8)
        results.append(outcome(model, fit(model, data, *callbacks)))
    assert_same(*results, 0)


def test_a_pipeline_stays_one_beside_another_step_callback():
    model, report = model_with(Pipeline()), StageReport(verbose=False)
    fit(model, batches(8), report, StopOnNaN())
    assert report.reports[0]["stages"]["tower"]["source"] == "measured"
    assert report.reports[0]["keys_per_step"] == 3


def test_figures_and_a_trace_are_written_for_tensorboard(tmp_path):
    report = StageReport(tmp_path, every=5, trace=(3, 4), verbose=False)
    fit(model_with(Pipeline(0)), batches(12), report)
    board = EventAccumulator(str(tmp_path / "stages"), tensor_size_guidance={"scalars": 0})
    board.Reload()
    written = {
        (event.step, tag): tf.make_ndarray(event.tensor_proto).item()
        for plugin in ("scalars", "text")
        for tag in board.PluginTagToContent(plugin)
        for event in board.Tensors(tag)
    }
    assert [one["steps"] for one in report.reports] == [3, 5, 2]
    for step, one in zip((5, 10, 12), report.reports, strict=True):
        assert written[step, "stage_ms/pull"] == pytest.approx(one["stages"]["pull"]["ms"])
        assert written[step, "step/examples_per_s"] == pytest.approx(one["examples_per_s"])
        assert written[step, "bottleneck"].decode() == one["verdict"]
    (trace,) = tmp_path.glob("stages/plugins/profile/*/*.xplane.pb")
    assert b"TfPsLookup" in trace.read_bytes()


def test_a_fit_that_is_all_warm_up_says_so(capsys):
    fit(model_with(None), batches(2), report := StageReport())
    assert not report.reports
    assert "Too few steps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trace": (1, 2)}, "needs a `log_dir`"),
        ({"log_dir": "logs", "trace": (3, 2)}, "must be from 3"),
        ({"log_dir": "logs", "trace": 3}, "first step, last step"),
        ({"every": 0}, "`every` must be from 1"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        StageReport(**options)
