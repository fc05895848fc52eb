"""tf_ps.export."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf
from pyarrow import fs

from tf_ps.distribute.chief import gets_ready_to_save
from tf_ps.graph.tracing import op_types_in
from tf_ps.layers.table_layer import features_of, tables_of
from tf_ps.ops.stock import frozen
from tf_ps.ops.stock.examples import parse
from tf_ps.ops.stock.frozen_table import FrozenTable
from tf_ps.serving import signatures
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.filesystem import resolve
from tf_ps.storage.replacing import check_writable


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    input_signature: Any = None,
    preprocess: Callable[[Any], Any] | None = None,
    tower_only: bool = False,
    examples: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Writes a SavedModel of stock ops, with a copy of the rows, that loads without tf_ps.

    Its `serve` function takes the inputs as the model does, and its `serving_default` signature
    takes them by name. There a ragged input `x` is `x_values` and `x_row_splits`.

    Args:
        model: A Keras model with tables.
        path: The folder to write, or an object store's URL.
        input_signature: Specs in the structure of the inputs. Needed only for a subclassed
            keras.Model, or with `preprocess`.
        preprocess: Stock ops from those inputs to the model's.
        tower_only: For a SplitModel whose tables are too large to copy: exports the tower, with the
            outputs of `embed` as its inputs.
        examples: Makes its one input `examples`, a batch of serialised `tf.train.Example`s with a
            feature for each input.
        storage_options: Arguments for pyarrow's file system, when a path is an object store's URL.

    Raises:
        ValueError: The model's inputs are not known, or `tower_only` is given with `examples` or
            for a model that is no `SplitModel`.

    Examples:
        >>> table, ids = tf_ps.Table("ads", dim=2), keras.Input((), dtype="int64")
        >>> table.assign([7], [[1, 2]])
        >>> tf_ps.export(keras.Model(ids, tf_ps.layers.SparseEmbedding(table)(ids)), "exported")
        >>> loaded = tf.saved_model.load("exported")
        >>> loaded.serve(np.array([7, 8])).numpy().tolist()
        [[1.0, 2.0], [0.0, 0.0]]
    """
    if isinstance(model, keras.Model) and not gets_ready_to_save(model, path):
        return
    inputs = signatures.inputs_of(model) if input_signature is None else input_signature
    if inputs is None:
        raise ValueError(
            f"The inputs of '{model.name}' are not known. Pass `input_signature`, such as "
            'tf.TensorSpec([None, 26], tf.int64, "ids"), in the structure that the model takes.'
        )
    if isinstance(inputs, list) and len(inputs) == 1:  # as Keras writes a signature
        (inputs,) = inputs
    specs = keras.tree.map_structure(signatures.spec_of, inputs)
    prepare: Callable[[Any], Any] = preprocess or (lambda inputs: inputs)
    if tower_only:
        if examples:
            raise ValueError("`examples` needs the tables, which `tower_only` leaves out.")
        if not hasattr(model, "embed") or not hasattr(model, "tower"):
            raise ValueError("`tower_only` needs a split model: a SplitModel or a WideDeep.")
        embed = tf.function(lambda x: model.embed(prepare(x), training=False), autograph=False)
        activations = embed.get_concrete_function(specs).structured_outputs
        specs = tf.nest.map_structure(signatures.spec_of, activations)
        return export(model.tower, path, input_signature=specs, storage_options=storage_options)

    if examples:
        prepare = _from_examples(prepare, specs, signatures.names_of(inputs))
        inputs = specs = tf.TensorSpec([None], tf.string, "examples")

    check_writable(f"{os.fspath(path)}/saved_model.pb", storage_options)
    counted = {feature.table for feature in features_of(model) if feature.cvm}
    copies = {table: FrozenTable(table, table in counted) for table in tables_of(model)}

    def predict(inputs: Any) -> Any:
        with frozen.using(copies):
            return model(prepare(inputs), training=False)

    # A bare module: the model itself would bring along its optimiser and its live tables.
    module = tf.Module()
    module.serve = tf.function(predict, input_signature=[specs], autograph=False)
    graph = module.serve.get_concrete_function()
    _check_stock(graph.graph)
    module.tables = list(copies.values())
    rows = set(map(id, module.variables))
    module.held = [*(v for v in graph.variables if id(v) not in rows), *_lookup_tables(model)]
    _save(module, _by_name(predict, specs, _names(inputs)), path, storage_options)


def _from_examples(
    prepare: Callable[[Any], Any], specs: Any, names: list[str]
) -> Callable[[Any], Any]:
    named = dict(zip(names, tf.nest.flatten(specs), strict=True))
    return lambda records: prepare(
        tf.nest.pack_sequence_as(specs, [*parse(records, named).values()])
    )


def _lookup_tables(model: keras.Model) -> list[Any]:
    """Such as a StringLookup's."""
    parts = tf.train.TrackableView(model).descendants()
    return [
        part for part in parts if isinstance(part, tf.saved_model.experimental.TrackableResource)
    ]


def _check_stock(graph: tf.Graph) -> None:
    if ours := sorted(op for op in op_types_in(graph) if op.startswith("TfPs")):
        raise ValueError(
            f"The model runs {', '.join(ours)} outside its tf_ps layers, or inside a tf.function "
            "that was already traced, so it cannot be exported with stock ops alone."
        )


def _names(inputs: Any) -> list[str]:
    # TensorFlow takes only identifiers here, and columns are called all sorts of things.
    names = [re.sub(r"\W", "_", name, flags=re.ASCII) for name in signatures.names_of(inputs)]
    names = [name if name[:1].isalpha() else f"x{name}" for name in names]
    return names if len(set(names)) == len(names) else [f"{n}_{i}" for i, n in enumerate(names)]


def _by_name(predict: Callable[[Any], Any], specs: Any, names: list[str]) -> Any:
    pairs = list(zip(names, tf.nest.flatten(specs), strict=True))

    def serving_default(**tensors: tf.Tensor) -> Any:
        inputs = [signatures.from_plain(name, spec, tensors) for name, spec in pairs]
        outputs = predict(tf.nest.pack_sequence_as(specs, inputs))
        if isinstance(outputs, Mapping):
            return outputs
        return {f"output_{i}": output for i, output in enumerate(tf.nest.flatten(outputs))}

    plain = {
        key: tf.TensorSpec(part.shape, part.dtype, key)
        for pair in pairs
        for key, part in signatures.plain_specs(*pair).items()
    }
    return tf.function(serving_default, autograph=False).get_concrete_function(**plain)


def _save(
    module: tf.Module, signature: Any, path: str | os.PathLike[str], options: StorageOptions
) -> None:
    filesystem, inside = resolve(path, options)
    if isinstance(filesystem, fs.LocalFileSystem):
        tf.saved_model.save(module, inside, signatures=signature)
        return
    with tempfile.TemporaryDirectory(prefix="tf_ps-") as scratch:
        tf.saved_model.save(module, scratch, signatures=signature)
        fs.copy_files(scratch, inside, destination_filesystem=filesystem)
