"""Makes a `tf.data.Dataset` of batches from parsed examples."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ps import _native
from tf_ps.data.examples import Examples, Lists, in_multiples, offsets_of
from tf_ps.data.formats.native_parsers import fail_with
from tf_ps.data.io.shutdown import until_exit

# Handing a piece to TensorFlow takes a millisecond or two, whatever its size.
_PIECE_BYTES = 4 << 20
_ERROR_START = "Cannot read the click log: "


def error_message(error: BaseException) -> str | None:
    r"""Finds the reader's own message within the long error that TensorFlow raises.

    Args:
        error: What iterating over a dataset, or `fit`, raised.

    Returns:
        The message, or None if the error is not a reader's.

    Examples:
        >>> _ = pathlib.Path("clicks.csv").write_text("click,user,price\n1,ann,2.5\n0,bo,1.5\n")
        >>> layout = tf_ps.data.detect("clicks.csv")
        >>> _ = pathlib.Path("bad.csv").write_text("click,user,price\n1,ann,2.5\n0,bo\n")
        >>> try:
        ...     list(tf_ps.data.read("bad.csv", layout, batch_size=8))
        ... except tf.errors.InvalidArgumentError as error:
        ...     print(tf_ps.data.error_message(error).split(". ")[0])
        bad.csv, line 3: expected 3 fields, found 2
    """
    found = re.search(f"{_ERROR_START}(.*?)\n\n", str(error), re.DOTALL)
    return found[1] if found else None


def to_dataset(
    one_pass: Callable[[], Iterable[Examples]],
    spec: Mapping[str, tf.TypeSpec],
    batch_size: int,
    arrange: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
) -> tf.data.Dataset:
    """Python hands over many batches at a time, and TensorFlow cuts them apart without the GIL."""
    if batch_size < 1:
        raise ValueError(f"`batch_size` must be at least 1, but is {batch_size}.")
    flat_spec = {name: _flat_spec(each) for name, each in spec.items()}

    def pieces() -> Iterator[tuple[bytes, int, dict[str, Any]]]:
        # TensorFlow 2.22 undoes this for the whole process when it makes a generator dataset.
        _native.keep_freed_memory()
        try:
            for piece in in_multiples(one_pass(), batch_size, _PIECE_BYTES):
                yield b"", len(piece), {name: _flat(piece.parts[name]) for name in spec}
        except (OSError, ValueError) as error:
            message = _ERROR_START + re.sub("\n+", "\n", str(error).strip()) + "\n\n"
            yield message.encode(errors="replace"), 0, tf.nest.map_structure(_empty, flat_spec)

    def once_per_batch(problem: tf.Tensor, size: tf.Tensor, parts: Any) -> tf.data.Dataset:
        # No `map` in here: TensorFlow would set its function up again for every piece.
        with tf.control_dependencies([fail_with(problem)]):
            begins = tf.data.Dataset.range(0, tf.identity(size), batch_size)
        return tf.data.Dataset.zip(begins, tf.data.Dataset.from_tensors(parts).repeat())

    def cut(begin: tf.Tensor, parts: dict[str, Any]) -> Any:
        x = {name: _rows(parts[name], spec[name], begin, begin + batch_size) for name in spec}
        targets = [x.pop(name) for name in ("label", "weight") if name in x]
        x = arrange(x) if arrange else x
        return (x, *targets) if targets else x

    signature = (tf.TensorSpec([], tf.string), tf.TensorSpec([], tf.int64), flat_spec)
    dataset = tf.data.Dataset.from_generator(
        lambda: until_exit(pieces()), output_signature=signature
    )
    options = tf.data.Options()
    # Workers share out the files themselves; a second split would drop examples.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # With the tuner on, the end of a pass waits for its thread to wake: up to as long again.
    options.autotune.enabled = False
    return dataset.prefetch(2).flat_map(once_per_batch).map(cut).prefetch(2).with_options(options)


def _flat(part: Any) -> Any:
    return (part.values, offsets_of(part.counts)) if isinstance(part, Lists) else part


def _flat_spec(spec: tf.TypeSpec) -> Any:
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.TensorSpec([None], spec.dtype), tf.TensorSpec([None], tf.int64)
    return tf.TensorSpec(spec.shape, spec.dtype)


def _empty(spec: tf.TensorSpec) -> tf.Tensor:
    return np.zeros([0, *spec.shape[1:]], spec.dtype.as_numpy_dtype)


def _rows(part: Any, spec: tf.TypeSpec, begin: tf.Tensor, end: tf.Tensor) -> Any:
    if not isinstance(spec, tf.RaggedTensorSpec):
        return part[begin:end]
    values, offsets = part
    slots = spec.shape[1]
    splits = offsets[begin * slots : end * slots + 1]
    lists = tf.RaggedTensor.from_row_splits(
        values[splits[0] : splits[-1]], splits - splits[0], validate=False
    )
    return tf.RaggedTensor.from_uniform_row_length(lists, slots, validate=False)
