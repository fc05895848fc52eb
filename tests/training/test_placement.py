"""Where the ops of a step run. The tower's device is a real GPU where TensorFlow sees one."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

TABLE_OPS = {"TfPsLookup", "TfPsCountKeys", "TfPsLookupGrad", "TfPsPush"}


@pytest.fixture(scope="module")
def found():
    command = [sys.executable, Path(__file__).with_name("placement_probe.py")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    print("The tower's device is", found["tower"])
    return found


def devices_of(run, part_of_name):
    return {device for op, device in run["ops"] if part_of_name in op}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["by default", "named", "float16", "6 slots", "pipeline", "micro-batches"]
)
def test_table_ops_run_on_the_cpu_and_every_matmul_on_the_towers_device(found, case):
    run = found[case]
    assert {op for op, _ in run["ops"] if op.startswith("TfPs")} >= TABLE_OPS
    assert devices_of(run, "TfPs") == set(run["embed"]) == {"CPU:0"}
    assert devices_of(run, "MatMul") == set(run["weights"]) == {found["tower"]}


def test_the_tower_can_be_kept_on_the_cpu(found):
    run = found["on the CPU"]
    assert devices_of(run, "MatMul") == devices_of(run, "TfPs") == set(run["weights"]) == {"CPU:0"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "types"),
    [
        ("by default", ["float32", "float32"]),
        ("named", ["float32", "float32"]),
        ("float16", ["float16", "float32"]),
        ("6 slots", ["float32"]),
    ],
)
def test_each_output_and_its_gradient_cross_once(found, case, types):
    def sent_to(target, *marks):
        copies = found[case]["copies"]
        return sorted(t for to, t, op in copies if to == target and any(m in op for m in marks))

    assert sent_to(found["tower"], "embed/", "activation") == types
    assert sent_to("CPU:0", "gradient") == types
    assert "int64" not in sent_to(found["tower"], "data")  # the ids


def test_no_copy_is_made_for_a_slot(found):
    assert len(found["2 slots"]["copies"]) == len(found["6 slots"]["copies"]) > 0


def test_xla_compiles_the_tower_and_nothing_else(found):
    run = found["XLA"]
    assert run["xla"] == [found["tower"]]
    assert not devices_of(run, "MatMul")
    assert {op for op, _ in run["ops"] if op.startswith("TfPs")} >= TABLE_OPS
    assert devices_of(run, "TfPs") == {"CPU:0"}
    assert not found["named"]["xla"]


@pytest.mark.parametrize(
    "case", ["by default", "named", "XLA", "float16", "pipeline", "micro-batches"]
)
def test_the_result_is_that_of_the_cpu(found, case):
    """An epoch is one batch here, so even the pipeline's rows are fresh."""
    tolerance = 2e-3 if case == "float16" else 1e-5
    for what in ("losses", "rows"):
        np.testing.assert_allclose(found[case][what], found["on the CPU"][what], atol=tolerance)


def test_xla_finds_the_seed_of_a_dropout_that_was_made_on_another_device(found):
    run = found["XLA with dropout"]
    assert run["xla"] == [found["tower"]]
    assert run["losses"] != found["XLA"]["losses"]


def test_a_loaded_export_keeps_its_rows_on_the_cpu(found):
    host = found["tower"].replace("GPU", "CPU")
    assert found["export"] == {"rows": [[host, "int32"]] * 5, "weights": [found["tower"]]}
    # Without a GPU, this shows that none could hold them.
    for kernel in kernels.get_registered_kernels_for_op("VarHandleOp").kernel:
        if kernel.device_type in ("GPU", "DEFAULT"):
            (constraint,) = kernel.constraint
            assert tf.int32.as_datatype_enum not in constraint.allowed_values.list.type


def test_an_absent_device_is_an_error_that_lists_those_present(found):
    assert "no device 'GPU:99'" in found["absent"]
    assert "CPU:0" in found["absent"]
    assert found["tower"] in found["absent"]


def test_a_tower_whose_weights_are_elsewhere_is_refused(found):
    assert "was made on CPU:0" in found["built elsewhere"]
