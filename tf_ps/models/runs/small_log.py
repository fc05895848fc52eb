"""A log that fits in memory, and so can be trained on for as long as is best."""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from tf_ps.config.recipe import MIN_COUNT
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

    def best_plan(
        self,
        new_model: Callable[[], ClickModel],
        decay: float,
        min_count: int | None,
        report: Callable[[str], None],
    ) -> tuple[int, int]:
        """The epochs and least count with which a scratch model does best on a held-out part."""
        count = min(int(_SHARE_HELD_OUT * len(self.examples)), _MOST_HELD_OUT)
        if count < _LEAST_HELD_OUT:
            report("Training for one epoch: there are too few examples to choose by.")
            return 1, min_count or 1
        order = np.random.default_rng([self.seed, 1]).permutation(len(self.examples))
        held_out, rows = self.examples[np.sort(order[:count])], order[count:]
        scoring = to_dataset(lambda: [held_out], self.passes.spec(), 4096)

        def loss_of(epochs: int, least_count: int) -> float:
            model, steps = new_model(), math.ceil(len(rows) / self.batch_size)
            with wide_only_below(least_count, epochs, model.tables):
                fit_annealed(model, self.batches(rows, Progress()), steps, epochs, decay, self.seed)
            loss = model.loss_on(scoring)
            report(f"{_words(epochs, least_count)}: loss {loss:.4f} on {count:,} held-out examples")
            return loss

        best, chosen, least = 1, min_count or MIN_COUNT, math.inf
        for epochs in _EPOCHS_TO_TRY:
            if not (loss := loss_of(epochs, chosen)) < least:
                break
            best, least = epochs, loss
        # Where labels have little noise, a key's few examples are worth learning by heart.
        if min_count is None and loss_of(best, 1) < least:
            chosen = 1
        report(f"Chose {_words(best, chosen)}, now on all examples. --epochs skips this search.")
        return best, chosen


def _words(epochs: int, min_count: int) -> str:
    return f"{epochs} epoch{'s' * (epochs > 1)} with --min-count {min_count}"
