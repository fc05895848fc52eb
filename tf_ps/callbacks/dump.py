"""Writes tensors for each example, and weights, to text files during training."""

import hashlib
import os
import re
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import keras
import numpy as np
from pyarrow import fs

from tf_ps.callbacks.step_callback import StepCallback, names_of
from tf_ps.callbacks.step_outputs import send_to_python
from tf_ps.config.checks import integer, number
from tf_ps.jobs.job import current_job
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.filesystem import resolve
from tf_ps.training.executors.driver import settle
from tf_ps.training.hooks import Watched, weights_named

_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})


class Dump(StepCallback):
    """Writes tensors for each example of a `fit`, and weights, to text files.

    An example's line is `id TAB name:count:value:value... TAB ...`, in the file `part-WORKER-N`.
    Weights go to `weights-WORKER-N`, as `(step,path):value:value...`. N counts the calls of `fit`.

    Args:
        folder: A path or a URL.
        tensors: Named as for StopOnNaN, each with one entry for each example.
        ids: The tensor that names the examples, such as the "text" of `data.read(text=[...])`.
            Further columns follow the first. Without it, examples are numbered as they come.
        sample: The share of examples to write. It goes by a hash of the id, so every run and every
            model dumps the same ones.
        weights: Layers, or paths of weights.
        weights_every: The steps between two dumps of those.
        storage_options: Arguments for pyarrow's file system, when a path is an object store's URL.

    Raises:
        ValueError: Neither tensors nor weights are named.

    Examples:
        >>> table = tf_ps.Table("ads", dim=4, wide=True)
        >>> model = tf_ps.models.WideDeep(table, tower=[8])
        >>> model.compile("adam", "binary_crossentropy")
        >>> ids, labels = np.array([[7, 9], [8, 9]]), np.array([[1], [0]])
        >>> dump = tf_ps.callbacks.Dump("dump", "label")
        >>> history = model.fit(ids, labels, shuffle=False, verbose=0, callbacks=[dump])
        >>> next(pathlib.Path("dump").iterdir()).read_text().split()
        ['0', 'label:1:1', '1', 'label:1:0']
    """

    _calls_python = True

    def __init__(
        self,
        folder: str | os.PathLike[str],
        tensors: str | Sequence[str] = (),
        *,
        ids: str | None = None,
        sample: float = 1.0,
        weights: str | Sequence[str] = (),
        weights_every: int = 1,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__()
        self.tensors, self.weights = names_of("tensors", tensors), names_of("weights", weights)
        if not (self.tensors or self.weights):
            raise ValueError("There is nothing to dump. Name `tensors`, `weights` or both.")
        self.ids, self.sample = ids, number("sample", sample, 0, 1, open_="(")
        self.weights_every = integer("weights_every", weights_every, 1, 2**62)
        self._filesystem, self._folder = resolve(folder, storage_options)
        self._batches: deque[Any] = deque()
        self._files: dict[str, Any] = {}
        self._examples = self._steps = self._steps_before = self._next_weights = 0

    def _watched(self) -> Sequence[str]:
        return (*self.tensors, self.ids) if self.tensors and self.ids else self.tensors

    def _observe(self, tensors: Watched) -> None:
        fields = {
            name if i == 0 else f"{name}.{i}": each
            for name in self.tensors
            for i, each in enumerate(tensors[name])
        }
        for name, each in fields.items():
            if each.shape.rank == 0:
                raise ValueError(
                    f"'{name}' is one number, and not one for each example. Use Fetch."
                )
        if fields:
            names, ids = list(fields), tensors[self.ids][:1] if self.ids else []
            send_to_python(
                (ids, list(fields.values())), lambda got: self._batches.append((names, *got))
            )

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        super().on_train_begin()
        self._close()  # those of a `fit` that failed
        self._batches.clear()

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._steps_before = self._steps

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        while self._batches:
            self._write("part", self._lines(*self._batches.popleft()))
        step = self._steps_before + batch
        self._steps = step + 1
        if self.weights and step >= self._next_weights and current_job().is_chief:
            self._next_weights = step - step % self.weights_every + self.weights_every
            self._write("weights", [f"({step},{w.path}){_values(w)}\n" for w in self._weights()])

    def on_train_end(self, logs: dict[str, float] | None = None) -> None:
        self.on_train_batch_end(self._steps - self._steps_before - 1)
        self._close()

    def _weights(self) -> list[keras.Variable]:
        settle(self.model, weights=True)
        found = {name: weights_named(self.model, name) for name in self.weights}
        if unknown := [name for name, weights in found.items() if not weights]:
            paths = [weight.path for weight in self.model.trainable_weights]
            raise ValueError(f"The model has no weight or layer {unknown[0]!r}. It has {paths}.")
        return [weight for weights in found.values() for weight in weights]

    def _lines(self, names: list[str], ids: list[Any], fields: list[Any]) -> list[str]:
        columns = [_by_example(each) for each in (*ids, *fields)]
        count = len(columns[0])
        if odd := [n for n, c in zip(names, columns[len(ids) :], strict=True) if len(c) != count]:
            raise ValueError(f"'{odd[0]}' does not have one entry for each of {count} examples.")
        first, self._examples = self._examples, self._examples + count
        lines = []
        for i in range(count):
            head = _texts(columns[0][i]) if ids else [str(first + i)]
            if self.sample == 1 or _draw("".join(head[:1])) < self.sample:
                pairs = zip(names, columns[len(ids) :], strict=True)
                cells = [f"{name}:{column[i].size}{_values(column[i])}" for name, column in pairs]
                lines.append("\t".join(head + cells) + "\n")
        return lines

    def _write(self, kind: str, lines: list[str]) -> None:
        if kind not in self._files:
            self._filesystem.create_dir(self._folder)
            stem = f"{kind}-{current_job().index:03d}-"
            listed = self._filesystem.get_file_info(fs.FileSelector(self._folder))
            taken = [re.fullmatch(stem + r"(\d+)", info.base_name) for info in listed]
            serial = max((int(found[1]) + 1 for found in taken if found), default=0)
            path = f"{self._folder}/{stem}{serial:05d}"
            self._files[kind] = self._filesystem.open_output_stream(path)
        self._files[kind].write("".join(lines).encode(errors="surrogateescape"))

    def _close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


def _by_example(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    values, offsets = value
    return [values[start:end] for start, end in pairwise(offsets)]


def _draw(text: str) -> float:
    digest = hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=6).digest()
    return int.from_bytes(digest, "little") / 2**48


def _texts(values: Any) -> list[str]:
    flat = np.ravel(values)
    if flat.dtype.kind in "OS":
        return [each.decode(errors="surrogateescape").translate(_ESCAPES) for each in flat]
    # NumPy prints a float with the fewest digits that read back as the same one.
    return flat.astype(np.uint64 if flat.dtype == np.int64 else flat.dtype).astype(str).tolist()


def _values(values: Any) -> str:
    return "".join(f":{text}" for text in _texts(values))
