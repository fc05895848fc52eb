"""Streams click logs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_ps.data.batches import to_dataset
from tf_ps.data.examples import Examples, shuffled
from tf_ps.data.io.tables import Data
from tf_ps.data.layout import Layout
from tf_ps.data.passes import FILES_AT_ONCE, Passes
from tf_ps.data.progress import Progress


def read(
    files: Data,
    layout: Layout | None = None,
    *,
    batch_size: int,
    shuffle_buffer: int = 0,
    seed: int = 0,
    labels: bool = True,
    text: Sequence[str] = (),
    negative_rate: float = 1.0,
    worker: int = 0,
    workers: int = 1,
    pipe_command: str | None = None,
    files_at_once: int = FILES_AT_ONCE,
    skip_bad_lines: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    named: bool = False,
) -> tf.data.Dataset:
    r"""Streams a click log as a `tf.data` dataset.

    Args:
        files: Files, folders, globs or URLs; or a pandas DataFrame or Arrow table.
        layout: Detected if None. Give validation and prediction the layout of training.
        batch_size: The number of examples in a batch.
        shuffle_buffer: How many examples to shuffle among, anew on each pass. 0 keeps their order.
        seed: For the shuffle and for the choice of negatives.
        labels: If False, a batch is just `x`, and the files need no label or weight.
        text: Columns to pass on as strings too, in `x["text"]`.
        negative_rate: The share of negatives to keep. Each gets the weight `1 / negative_rate`.
        worker: Which share of the files to read, from 0.
        workers: Into how many shares they are divided.
        pipe_command: A shell command that gets each file on its standard input and converts it.
        files_at_once: How many files are open, and so how many converters run.
        skip_bad_lines: Counts and logs a bad line, and goes on without it.
        storage_options: Arguments for pyarrow's S3, GCS or HDFS file system.
        progress: Is kept up to date while the files are read.
        named: `x` has a tensor under each column's name, as an `EmbeddingCollection` takes them.

    Returns:
        Batches of `(x, label)` or `(x, label, weight)`. The label is `[batch, labels]`, and
        `layout.feature_spec()` describes `x`, which has `ids` `[batch, slots]` and `dense` `[batch,
        n]`.

    Raises:
        ValueError: An argument is out of range, or no layout can be detected.
        tf.errors.InvalidArgumentError: From the dataset, when a bad line's batch is due. See
            `error_message`.

    Examples:
        >>> _ = pathlib.Path("clicks.csv").write_text("click,user,price\n1,ann,2.5\n0,bo,1.5\n")
        >>> x, label = next(iter(tf_ps.data.read("clicks.csv", batch_size=8)))
        >>> x["ids"].shape, x["dense"].numpy().tolist(), label.numpy().tolist()
        (TensorShape([2, 1]), [[2.5], [1.5]], [[1.0], [0.0]])
    """
    if shuffle_buffer < 0:
        raise ValueError(f"`shuffle_buffer` cannot be negative, but is {shuffle_buffer}.")
    passes = Passes(
        files,
        layout,
        seed=seed,
        labels=labels,
        text=text,
        negative_rate=negative_rate,
        worker=worker,
        workers=workers,
        pipe_command=pipe_command,
        files_at_once=files_at_once,
        skip_bad_lines=skip_bad_lines,
        storage_options=storage_options,
        progress=progress,
        named=named,
    )

    def one_pass() -> Iterable[Examples]:
        random = passes.next_random()
        examples = passes.read(random, mix=shuffle_buffer > 0)
        return shuffled(examples, shuffle_buffer, random) if shuffle_buffer else examples

    return to_dataset(one_pass, passes.spec(), batch_size, passes.arrange)
