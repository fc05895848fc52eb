"""A log that fits in memory, and so can be trained on for as long as is best."""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from tf_ps.data import Progress
from tf_ps.data.batches import to_dataset
from tf_ps.data.examples import Array, Examples, concatenate, in_order
from tf_ps.data.passes import Passes
from tf_ps.models.runs.annealing import fit_annealed
from tf_ps.models.runs.click_model import ClickModel
from tf_ps.models.runs.rare_keys import wide_only_below

MOST_EXAMPLES, _MOST_BYTES = 500_000, 512 << 20
# Each is a training of its own, since the rates fall over all of its epochs.
_EPOCHS_TO_TRY = (1, 2, 3, 5, 8, 16)
_SHARE_HELD_OUT, _LEAST_HELD_OUT, _MOST_HELD_OUT = 0.2, 200, 20_000


def read_head(passes: Passes, most: int) -> tuple[Examples | None, bool]:
    """The first examples, and whether they are all."""
    pieces, count, size = [], 0, 0
    with contextlib.closing(passes.read(passes.next_random(), mix=False)) as reading:
        for piece in reading:
            pieces.append(piece)
            count, size = count + len(piece), size + sum(p.nbytes for p in piece.parts.values())
            if count > most or size > _MOST_BYTES:
                return concatenate(pieces), False
    return concatenate(pieces) if pieces else None, True


@dataclass(frozen=True)
class SmallLog:
    examples: Examples
    passes: Passes
    batch_size: int
    seed: int

    def batches(self, rows: Array, progress: Progress) -> tf.data.Dataset:
        """In a new order each time. `progress` counts examples in place of bytes."""
        random, size = np.random.default_rng(self.seed), len(rows)
        read = vars(replace(self.passes.progress, examples=size, total_bytes=size, bytes_read=size))

        def one_pass() -> Iterable[Examples]:
            vars(progress).update(read)
            return in_order(self.examples, random.permutation(rows))

        return to_dataset(one_pass, self.passes.spec(), self.batch_size)

    def best_epochs(
        self,
        new_model: Callable[[], ClickModel],
        decay: float,
        min_count: int,
        report: Callable[[str], None],
    ) -> int:
        """Those with the least loss on a random part that a scratch model has not trained on."""
        count = min(int(_SHARE_HELD_OUT * len(self.examples)), _MOST_HELD_OUT)
        if count < _LEAST_HELD_OUT:
            report("Training for one epoch: there are too few examples to choose by.")
            return 1
        order = np.random.default_rng([self.seed, 1]).permutation(len(self.examples))
        held_out, rows = self.examples[np.sort(order[:count])], order[count:]
        scoring = to_dataset(lambda: [held_out], self.passes.spec(), 4096)
        best, least = 1, math.inf
        for epochs in _EPOCHS_TO_TRY:
            model, steps = new_model(), math.ceil(len(rows) / self.batch_size)
            with wide_only_below(min_count, epochs, model.tables):
                fit_annealed(model, self.batches(rows, Progress()), steps, epochs, decay, self.seed)
            loss = model.loss_on(scoring)
            report(f"{_epochs(epochs)}: loss {loss:.4f} on {count:,} held-out examples")
            if not loss < least:
                break
            best, least = epochs, loss
        report(f"Chose {_epochs(best)}, now on all examples. --epochs skips this search.")
        return best


def _epochs(count: int) -> str:
    return f"{count} epoch{'s' * (count > 1)}"
