"""The AUC of `tf-ps train` over five seeds on public logs, beside a logistic regression.

It needs pandas and scikit-learn, and keras-rs for retrieval. It runs the logs that are named, and
passes any other flags on to `tf-ps train`.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from tf_ps.cli.train import train

FRAPPE_DCN = ["--model=dcn", "--dim=32", "--batch-size=1024", "--learning-rate=0.0007"]
FRAPPE_DCN += ["--epochs=24", "--decay=2.5"]


@dataclass(frozen=True)
class Log:
    """Tables of text, whose column `label` is 0 or 1."""

    training: pd.DataFrame
    test: pd.DataFrame
    numeric: Sequence[str] = ()
    validation: pd.DataFrame | None = None

    def for_tuning(self) -> "Log":
        """Score on the log's validation rows, or else on the last fifth of its training rows."""
        if self.validation is not None:
            return replace(self, test=self.validation)
        cut = len(self.training) * 4 // 5
        return replace(self, training=self.training[:cut], test=self.training[cut:])


def read(path: Path, **options: object) -> pd.DataFrame:
    return pd.read_csv(path, dtype=str, keep_default_na=False, **options)


def criteo(folder: Path) -> Log:
    """A folder with train.tsv and test.tsv, in the format of Criteo's display-advertising log."""
    counts = [f"I{i}" for i in range(1, 14)]
    names = ["label", *counts, *(f"C{i}" for i in range(1, 27))]
    parts = (read(folder / f"{part}.tsv", sep="\t", names=names) for part in ("train", "test"))
    return Log(*parts, numeric=counts)


def avazu(file: Path) -> Log:
    """A CSV file of Avazu's log. Its last two days are the test."""
    rows = read(file).drop(columns="id").rename(columns={"click": "label"})
    days = rows.hour.str[:6]
    is_late = days >= sorted(days.unique())[-2]
    return Log(rows[~is_late], rows[is_late])


def movielens(folder: Path) -> Log:
    """RecBole's folder ml-100k. A rating of 4 or 5 is positive, and the last fifth is the test."""
    rows, users, films = (
        read(folder / f"ml-100k.{part}", sep="\t").rename(columns=lambda name: name.split(":")[0])
        for part in ("inter", "user", "item")
    )
    rows = rows.merge(users, how="left").merge(films, how="left")
    rows["label"] = np.where(rows.rating.astype(float) >= 4, "1", "0")
    rows["class"] = rows["class"].str.replace(" ", "|")
    rows = rows.drop(columns=["rating", "timestamp", "movie_title"])
    return Log(rows, rows).for_tuning()


def frappe(folder: Path) -> Log:
    """A folder with train.csv, valid.csv and test.csv of the benchmark Frappe_x1."""
    training, validation, test = (read(folder / f"{n}.csv") for n in ("train", "valid", "test"))
    return Log(training, test, validation=validation)


def one_hot(log: Log) -> list[sparse.csr_matrix]:
    """Numbers go into log-scale buckets, and each value of a list counts."""

    def examples(rows: pd.DataFrame) -> Iterator[dict[str, list[str]]]:
        rows = rows.drop(columns="label")
        for name in log.numeric:
            numbers = pd.to_numeric(rows[name])
            rows[name] = np.floor(2 * np.sign(numbers) * np.log1p(numbers.abs())).map(str)
        for row in rows.to_dict("records"):
            yield {name: cell.split("|") for name, cell in row.items()}

    encoder = DictVectorizer()
    return [encoder.fit_transform(examples(log.training)), encoder.transform(examples(log.test))]


def logistic_regression(log: Log) -> dict[str, float]:
    """Its C is chosen on the split that tf_ps's defaults were chosen on."""

    def aucs(split: Log, cs: Sequence[float]) -> Iterator[float]:
        x, held_out = one_hot(split)
        for c in cs:
            model = LogisticRegression(C=c, max_iter=1000).fit(x, split.training.label)
            yield roc_auc_score(split.test.label == "1", model.decision_function(held_out))

    cs = (0.01, 0.03, 0.1, 0.3, 1, 3, 10)
    best = cs[np.argmax(list(aucs(log.for_tuning(), cs)))]
    return {"auc": round(next(aucs(log, [best])), 4), "C": best}


def tf_ps_train(log: Log, flags: Sequence[str], seeds: int) -> dict[str, object]:
    runs, start = [], time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        log.training.to_csv(training := f"{scratch}/training.csv", index=False)
        log.test.to_csv(test := f"{scratch}/test.csv", index=False)
        arguments = [training, f"--validation={test}", *flags, "--json"]
        arguments += [f"--numeric={name}" for name in log.numeric]
        for seed in range(seeds):
            with contextlib.redirect_stdout(io.StringIO()) as out:
                train.main([*arguments, f"--seed={seed}"], standalone_mode=False)
            runs.append(json.loads(out.getvalue()))
    found = pd.DataFrame(runs).assign(calibration=lambda run: run.predicted_ctr / run.actual_ctr)
    return {
        **found[["auc", "log_loss", "calibration"]].mean().round(4).to_dict(),
        "aucs": found.auc.round(4).tolist(),
        "epochs": found.epochs.tolist(),
        "seconds_a_run": round((time.monotonic() - start) / seeds),
    }


def retrieval(folder: Path, seeds: int) -> None:
    script = Path(__file__).parents[1] / "examples" / "two_tower_retrieval.py"
    flags = ["--embedding", "table", "keras", f"--seeds={seeds}"]
    subprocess.run([sys.executable, script, folder / "ml-100k.inter", *flags], check=True)


def show(log: str, model: str, figures: dict) -> None:
    print(json.dumps({"log": log, "model": model, **figures}), flush=True)


if __name__ == "__main__":
    logs: dict[str, Callable[[Path], Log]] = {
        each.__name__: each for each in (criteo, avazu, movielens, frappe)
    }
    models = ["logistic", "defaults", "dcn", "retrieval"]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name, load in logs.items():
        parser.add_argument(f"--{name}", type=Path, metavar="PATH", help=load.__doc__)
    parser.add_argument("--only", nargs="+", choices=models, default=models)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--tuning", action="store_true", help=Log.for_tuning.__doc__)
    args, more = parser.parse_known_args()
    for name, load in logs.items():
        if not (path := getattr(args, name)):
            continue
        log = load(path).for_tuning() if args.tuning else load(path)
        if "logistic" in args.only:
            show(name, "logistic regression", logistic_regression(log))
        if "defaults" in args.only:
            show(name, " ".join(more) or "defaults", tf_ps_train(log, more, args.seeds))
        if "dcn" in args.only and load is frappe:
            flags = [*FRAPPE_DCN, *more]
            show(name, " ".join(flags), tf_ps_train(log, flags, args.seeds))
        if "retrieval" in args.only and load is movielens and not args.tuning:
            retrieval(path, args.seeds)
