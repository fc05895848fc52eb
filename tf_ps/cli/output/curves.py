"""Draws the ROC and calibration curves of `tf-ps evaluate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tf_ps.storage.replacing import check_writable

if TYPE_CHECKING:
    from tf_ps.metrics.validation_scores import BinaryScores

_SUFFIXES = (".png", ".svg", ".pdf")


def check_can_draw(path: Path) -> None:
    """Before the files are read."""
    if path.suffix.lower() not in _SUFFIXES:
        raise click.UsageError(f"--plot takes a name that ends in {', '.join(_SUFFIXES)}: {path}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise click.ClickException("--plot needs matplotlib: pip install 'tf-ps[plot]'") from None
    check_writable(path, None)


def draw(path: Path, labels: Mapping[str, "BinaryScores"]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # A label's name is the user's text, and no formula.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(10, 4.8), layout="constrained")
        roc, calibration = figure.subplots(1, 2)
        lines, names = [], []
        for name, scores in labels.items():
            lines += roc.plot(*scores.roc_curve())
            calibration.plot(*scores.calibration_curve(), marker="o")
            auc = scores.result()["auc"]
            names.append(name if auc is None else f"{name} (AUC {auc:.4f})")
        roc.set(title="ROC", xlabel="False positive rate", ylabel="True positive rate")
        roc.legend(lines, names, loc="lower right")
        calibration.set(
            title="Calibration, in tenths of the examples",
            xlabel="Predicted rate",
            ylabel="Actual rate",
        )
        for axes in (roc, calibration):
            axes.axline((0, 0), slope=1, color="grey", linestyle=":")
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
