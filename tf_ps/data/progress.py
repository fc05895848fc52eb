"""What a reader has read and skipped."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

_PROBLEMS_KEPT = 5
_SHARE_WORTH_SKIPPING = 0.2
_ENOUGH_TO_JUDGE = 10_000

T = TypeVar("T")


class NoExamples(ValueError):
    """The files are empty, or have just a header."""


@dataclass
class Progress:
    r"""Counts of the current pass over the files, which run a little ahead of training.

    Attributes:
        bytes_read: Of the files as they are stored, so compressed or unconverted.
        total_bytes: The size of all the files, in the same terms.
        examples: The examples read, after negatives were downsampled.
        positives: Those of them whose first label is positive.
        skipped_lines: The bad lines that `skip_bad_lines` has passed over.
        problems: What was wrong with the first few of those.
        positives_by_label: For each label that is binary, once examples have been read.

    Examples:
        >>> _ = pathlib.Path("clicks.csv").write_text("click,user,price\n1,ann,2.5\n0,bo,1.5\n")
        >>> progress = tf_ps.data.Progress()
        >>> batches = list(tf_ps.data.read("clicks.csv", batch_size=8, progress=progress))
        >>> progress.examples, progress.positives
        (2, 1)
    """

    bytes_read: int = 0
    total_bytes: int = 0
    examples: int = 0
    positives: int = 0
    skipped_lines: int = 0
    problems: list[str] = field(default_factory=list)
    positives_by_label: dict[str, int] | None = field(default=None, compare=False)

    def require_both_classes(self) -> None:
        """Checks, after a pass, that there was something to learn.

        Raises:
            ValueError: All examples had the same label.
        """
        by_label = self.positives_by_label
        for name, positives in ({"": self.positives} if by_label is None else by_label).items():
            if self.examples and positives in (0, self.examples):
                raise ValueError(
                    f"All {self.examples:,} examples are {'positive' if positives else 'negative'}"
                    + (f" in {quote(name)}" if len(by_label or ()) > 1 else "")
                    + ", and a click model needs both classes. Check --label, --positive and "
                    "--label-threshold, or add data."
                )


@dataclass
class BadLines:
    """Refuses the bad lines of one file, or counts them if they are to be skipped.

    The refusal waits for `settle`, at the end of the line's block: only then is it known whether
    skipping is good advice, or would throw much of the file away.
    """

    file: str
    progress: Progress
    skip: bool = False
    unit: str = "line"
    blanked: set[int] = field(default_factory=set)  # skipped lines that were left blank
    _first: str = ""
    _first_number: int = 0
    _count: int = 0
    _any_good: bool = False

    def report(self, number: int, problem: str) -> None:
        message = f"{self.file}, {self.unit} {number}: {problem}."
        if not self.skip:
            if not self._first or number < self._first_number:
                self._first, self._first_number = message, number
            self._count += 1
            if self._count >= _ENOUGH_TO_JUDGE:
                self.settle(0)
            return
        self.progress.skipped_lines += 1
        if len(self.progress.problems) < _PROBLEMS_KEPT:
            self.progress.problems.append(message)

    def settle(self, good_lines: int) -> None:
        """Raises the first refusal, if there is one. `good_lines` were read beside the bad."""
        self._any_good |= good_lines > 0
        if not self._first:
            return
        if self._count == 1 and not self._any_good:
            raise ValueError(self._first)
        is_rare = self._count <= max(1, _SHARE_WORTH_SKIPPING * (self._count + good_lines))
        if is_rare or self._count <= min(2, good_lines):
            raise ValueError(f"{self._first} Use --skip-bad-lines to go on without it.")
        raise ValueError(
            f"{self._first} {self._count - 1:,} more {self.unit}s near it are bad too."
        )

    def refusing_after(self, blocks: Iterable[T]) -> Iterator[T]:
        """Settles when the blocks end, or fail for what may be a consequence of the bad line."""
        try:
            yield from blocks
        except ValueError:
            self.settle(0)
            raise
        self.settle(0)

    def report_blanked(self, number: int, problem: str) -> None:
        self.report(number, problem)
        self.blanked.add(number)


def quote(value: str) -> str:
    """`value` as a message shows it."""
    return repr(value if len(value) <= 40 else value[:40] + "...")
