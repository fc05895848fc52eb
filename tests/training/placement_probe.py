"""Trains models in a process of its own, and prints where each step's ops ran.

The tower's device is a GPU where TensorFlow sees one, and otherwise a second logical CPU, which can
be made only before TensorFlow starts.
"""

import contextlib
import json
import tempfile

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

import tf_ps
from tf_ps.layers import SparseEmbedding
from tf_ps.models import WideDeep

HAS_GPU = bool(tf.config.list_physical_devices("GPU"))
TOWER = "GPU:0" if HAS_GPU else "CPU:1"
BATCH = 12
BYSTANDERS = "Const", "HostConst", "Identity", "NoOp"
ENDS = "send", "recv"


def wide_deep(device, dropout=False, **options):
    """Smooth, so that another device's rounding cannot flip a ReLU, and with it a gradient."""
    table = tf_ps.Table("t", 4, wide=True, optimizer=tf_ps.optimizers.SGD(1.0))
    hidden = [keras.layers.Dense(8, "tanh", dtype=options.get("dtype")) for _ in range(2)]
    hidden += [keras.layers.Dropout(0.5)] * dropout
    model = WideDeep(table, tower=keras.Sequential(hidden), cvm=True, device=device, **options)
    random = np.random.default_rng(0)
    dense = random.normal(size=(BATCH, 2)).astype("float32")
    return model, {"ids": random.integers(1, 30, (BATCH, 3)), "dense": dense}


def slot_by_slot(device, slots):
    """Its `embed` is a layer for each slot, and stock ops, whose gradients would stray."""
    table = tf_ps.Table("t", 4)
    inputs = [keras.Input((2,), dtype="int64") for _ in range(slots)]
    pooled = [SparseEmbedding(table, "mean")(ids) for ids in inputs]
    embed = keras.Model(inputs, keras.ops.tanh(keras.ops.concatenate(pooled, axis=1)), name="embed")
    tower = keras.Sequential([keras.layers.Dense(8, "relu"), keras.layers.Dense(1, "sigmoid")])
    x = tuple(np.random.default_rng(0).integers(1, 30, (slots, BATCH, 2)))
    return tf_ps.SplitModel(embed, tower, device=device), x


def place(device):
    return device.rpartition("device:")[2]


def run(make, scope=None, **compile_options):
    keras.utils.set_random_seed(0)
    context.enable_run_metadata()
    with tf.device(scope) if scope else contextlib.nullcontext():
        model, x = make()
        model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "bce", **compile_options)
        labels = (np.arange(BATCH) % 2).astype("float32")[:, None]
        with tf.device("CPU:0"):
            batches = tf.data.Dataset.from_tensors((x, labels))
        history = model.fit(batches, epochs=3, shuffle=False, verbose=0)
    functions = context.export_run_metadata().function_graphs
    context.disable_run_metadata()
    nodes = [n for f in functions for graph in f.partition_graphs for n in graph.node]
    return {
        "ops": sorted({(node.op, place(node.device)) for node in nodes}),
        "embed": sorted({place(node.device) for node in nodes if is_of_embed(node)}),
        "xla": sorted({place(n.device) for n in nodes if n.op == "_XlaRun" or compiles(n)}),
        "copies": list(copies(nodes)),
        "weights": sorted({place(weight.value.device) for weight in model.tower.weights}),
        "losses": history.history["loss"],
        "rows": model.tables[0].lookup(np.arange(1, 30)).tolist(),
    }


def is_of_embed(node):
    """Forward or backward. Constants and copies are named after their neighbours."""
    return "embed/" in node.name and node.op[0] != "_" and node.op not in BYSTANDERS


def compiles(node):
    return "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b


def copies(nodes):
    """Where each tensor that is sent to another device goes, its type, and the op that made it."""
    for node in nodes:
        if node.op in ("_Send", "_HostSend") and "/ctrl/" not in node.input[0]:
            source, target = (place(node.attr[f"{end}_device"].s.decode()) for end in ENDS)
            if source != target:
                yield target, tf.as_dtype(node.attr["T"].type).name, node.input[0]


def loaded_export():
    """Where its arrays are, by size, when it is loaded with the tower's device as the default."""
    model, x = wide_deep(None)
    model.tables[0].assign(np.arange(1, 1000), np.ones((999, 5)))
    expected = model(x)
    with tempfile.TemporaryDirectory() as folder:
        tf_ps.export(model, folder)
        with tf.device(TOWER):
            loaded = tf.saved_model.load(folder)
            served = loaded.serve(x)
    np.testing.assert_allclose(served, expected, atol=1e-5)
    weights = set(map(id, loaded.held))
    rows = [v for v in loaded.signatures["serving_default"].variables if id(v) not in weights]
    return {
        "rows": [[place(each.device), each.dtype.name] for each in rows],
        "weights": sorted({place(variable.device) for variable in loaded.held}),
    }


def error_of(attempt):
    try:
        attempt()
    except ValueError as error:
        return str(error)


def main():
    if HAS_GPU:
        tf.config.experimental.enable_tensor_float_32_execution(False)
    else:
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices()[0], halves)
    with tf.device("CPU:0"):
        built = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    staged, in_pieces = tf_ps.Pipeline(2), tf_ps.Pipeline(0, 5, metrics_on_cpu=True)
    found = {
        "tower": TOWER,
        "on the CPU": run(lambda: wide_deep("cpu")),
        # With a GPU, nothing at all is set.
        "by default": run(lambda: wide_deep(None), scope=None if HAS_GPU else TOWER),
        "named": run(lambda: wide_deep(TOWER)),
        "XLA": run(lambda: wide_deep(TOWER), jit_compile=True),
        "XLA with dropout": run(lambda: wide_deep(TOWER, dropout=True), jit_compile=True),
        "float16": run(lambda: wide_deep(TOWER, dtype="mixed_float16")),
        "pipeline": run(lambda: wide_deep(None, pipeline=staged), scope=None if HAS_GPU else TOWER),
        "micro-batches": run(lambda: wide_deep(TOWER, pipeline=in_pieces)),
        "2 slots": run(lambda: slot_by_slot(TOWER, 2)),
        "6 slots": run(lambda: slot_by_slot(TOWER, 6)),
        "export": loaded_export(),
        "absent": error_of(lambda: wide_deep("GPU:99")),
        "built elsewhere": error_of(
            lambda: tf_ps.SplitModel(keras.layers.Identity(), built, device=TOWER)
        ),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
