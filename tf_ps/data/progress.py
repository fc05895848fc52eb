"""What a reader has read and skipped."""

from dataclasses import dataclass, field

_PROBLEMS_KEPT = 5


class NoExamples(ValueError):
    """The files are empty, or have just a header."""


@dataclass
class Progress:
    """Counts of the current pass over the files, which run a little ahead of training.

    Attributes:
        bytes_read, total_bytes: Of the files as they are stored, so compressed or unconverted.
        examples, positives: After negatives were downsampled.
        problems: What was wrong with the first few of the `skipped_lines`.
    """

    bytes_read: int = 0
    total_bytes: int = 0
    examples: int = 0
    positives: int = 0
    skipped_lines: int = 0
    problems: list[str] = field(default_factory=list)

    def require_both_classes(self) -> None:
        """Raises ValueError if the labels read were all alike. Call it after a pass."""
        if self.examples and self.positives in (0, self.examples):
            raise ValueError(
                f"All {self.examples:,} examples are {'positive' if self.positives else 'negative'}"
                ", and a click model needs both classes. Check --label and --positive, or add data."
            )


@dataclass
class BadLines:
    """Refuses the bad lines of one file, or counts them if they are to be skipped."""

    file: str
    progress: Progress
    skip: bool = False
    unit: str = "line"
    blanked: set[int] = field(default_factory=set)  # skipped lines that were left blank

    def report(self, number: int, problem: str) -> None:
        message = f"{self.file}, {self.unit} {number}: {problem}."
        if not self.skip:
            raise ValueError(f"{message} Use --skip-bad-lines to go on without it.")
        self.progress.skipped_lines += 1
        if len(self.progress.problems) < _PROBLEMS_KEPT:
            self.progress.problems.append(message)

    def report_blanked(self, number: int, problem: str) -> None:
        self.report(number, problem)
        self.blanked.add(number)


def quote(value: str) -> str:
    """`value` as a message shows it."""
    return repr(value if len(value) <= 40 else value[:40] + "...")
