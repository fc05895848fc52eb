"""One process's part in `tf-ps train`. It imports TensorFlow."""

import math
import time
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import click
import numpy as np
from keras.callbacks import LambdaCallback

import tf_ps
from tf_ps.cli.evaluate import batches_to_score
from tf_ps.cli.options.data_options import DataOptions
from tf_ps.cli.options.model_options import check_unchanged, lasting_flags, recipe_of, was_given
from tf_ps.cli.options.tower_options import model_options, report_of
from tf_ps.cli.options.training_options import check_log_dir
from tf_ps.cli.output.training_output import ProgressBar
from tf_ps.config.recipe import DECAY
from tf_ps.data import Progress
from tf_ps.data.examples import Examples
from tf_ps.data.passes import Passes
from tf_ps.jobs.job import Job
from tf_ps.models.runs import building, divergence, small_log
from tf_ps.models.runs.annealing import fit_annealed
from tf_ps.models.runs.click_model import ClickModel
from tf_ps.models.runs.model_folder import ModelFolder
from tf_ps.models.runs.rare_keys import wide_only_below
from tf_ps.table.table import rows_now

_SHUFFLE_BUFFER = 100_000
_SAMPLE = 16_384  # examples that each of several workers reads, for the same first weights


class TrainingRun:
    def __init__(
        self, job: Job, files: Sequence[str], data: DataOptions, options: dict[str, Any]
    ) -> None:
        self._job, self._files, self._data, self._options = job, files, data, options
        self._is_alone = job.workers == 1 and not job.heter_workers
        self._is_synchronous = options["synchronous"] and job.workers > 1
        self._scope = (
            tf_ps.distribute.synchronous_strategy().scope()
            if self._is_synchronous
            else nullcontext()
        )
        self._recipe = recipe_of(options)
        self._flags = lasting_flags(self._recipe, data)
        self._resumed = options["resume"] and ModelFolder(options["resume"])
        self._out = ModelFolder(options["out"]) if options["out"] else self._resumed
        if self._resumed:
            self._layout = self._resumed.layout()
            check_unchanged(self._flags, saved := self._resumed.flags())
            self._flags = saved
        else:
            self._layout = data.detect(files)

    def run(self) -> dict[str, Any] | None:
        """The summary, on the chief."""
        saves = self._out and self._job.is_chief
        with self._out.held(self._is_in_place) if saves else nullcontext():
            return self._run()

    @property
    def _is_in_place(self) -> bool:
        return bool(self._resumed) and self._out.path.resolve() == self._resumed.path.resolve()

    def _run(self) -> dict[str, Any] | None:
        job = self._job
        if job.is_chief:
            self._check()
        passes = self._passes()
        head, is_all = small_log.read_head(
            passes, small_log.MOST_EXAMPLES if self._is_alone else _SAMPLE
        )
        log = None
        # Each epoch must draw its own negatives.
        if head and is_all and self._is_alone and self._data.negative_rate == 1:
            self._check_classes(passes.progress)
            log = small_log.SmallLog(head, passes, self._options["batch_size"], self._recipe.seed)
        with self._scope:
            model = self._model(head)
        seen = divergence.sample_of(head, passes) if head else []
        del head
        if job.role == "heter":
            model.model.fit()
            return None
        result = self._fit(model, log)
        if job.is_chief:
            if self._out:
                self._out.save(model, self._flags)
            divergence.warn_if_diverged(model, seen)
            result |= model.evaluate(self._held_out()).result()
            stats = [table.stats() for table in model.tables]
            result |= {key: sum(each[key] for each in stats) for key in ("rows", "row_bytes")}
        if self._is_synchronous:  # TensorFlow takes a worker that has left for one that has failed
            job.barrier("scored", timeout=math.inf)
        return result if job.is_chief else None

    def _check(self) -> None:
        """Mistakes in these should not wait for the end of training."""
        options, out = self._options, self._out
        if options["decay"] and not self._is_alone:
            raise click.UsageError("--decay is for training in one process.")
        if (options["min_count"] or 1) > 1 and not self._is_alone:
            raise click.UsageError("--min-count is for training in one process.")
        if self._flags.get("cvm") and (options["epochs"] or 1) > 1:
            warnings.warn(
                "With --cvm, from the second epoch on an example's own click is in its features.",
                stacklevel=1,
            )
        _say(self._layout.describe())
        if options["validation"]:
            next(iter(self._held_out()), None)
        if options["log_dir"]:
            check_log_dir(options["log_dir"])
        if out:
            out.check_can_save()
        if out and out.holds_a_model() and not self._is_in_place:
            _say(
                f"{out.path} holds a model, which is being replaced when training ends. To go on "
                f"with that one, use --resume {out.path}."
            )

    def _passes(self) -> Passes:
        return self._data.passes(self._files, self._layout, seed=self._recipe.seed)

    def _model_options(self) -> dict[str, Any]:
        show = building.show_source(self._layout, self._data.negative_rate)
        return {"show": show} | model_options(self._options, self._job)

    def _model(self, sample: Examples | None) -> ClickModel:
        recipe, options = self._recipe, self._model_options()
        if not self._resumed:
            return building.build(recipe, self._layout, self._job.cluster, sample, **options)
        rate = recipe.learning_rate if was_given("learning_rate") else None
        model: ClickModel = self._resumed.resume(self._job, rate, **options)
        if recipe.table_learning_rate is not None:
            for table in model.tables:
                building.set_learning_rate(table, recipe.table_learning_rate)
        if self._job.is_chief:
            rates = model.learning_rate, model.tables[0].learning_rate
            _say("Resuming at the learning rate {:g}, and {:g} for the vectors.".format(*rates))
        return model

    def _plan(self, model: ClickModel, log: small_log.SmallLog | None) -> tuple[int, float, int]:
        """The epochs, decay and least count. Decay would make a model forget its earlier days."""
        epochs, decay, min_count = (self._options[k] for k in ("epochs", "decay", "min_count"))
        is_trained = self._resumed or any(map(rows_now, model.tables))
        if is_trained and (min_count or 1) > 1:
            raise click.UsageError("--min-count is for a new model: old rows have earlier shows.")
        if log is None or is_trained:
            return epochs or 1, decay or 0.0, min_count or 1
        decay = DECAY if decay is None else decay
        if epochs or self._recipe.cvm:
            return epochs or 1, decay, min_count or 1

        def scratch() -> ClickModel:
            options = self._model_options()
            return building.build(
                self._recipe, self._layout, tf_ps.embedded(), log.examples, **options
            )

        epochs, min_count = log.best_plan(scratch, decay, min_count, _say)
        return epochs, decay, min_count

    def _fit(self, model: ClickModel, log: small_log.SmallLog | None) -> dict[str, Any]:
        job, size, seed = self._job, self._options["batch_size"], self._recipe.seed
        (epochs, decay, min_count), reading = self._plan(model, log), Progress()
        if log:
            count = len(log.examples)
            batches = log.batches(np.arange(count), reading)
        else:
            count = self._count() if decay else 0
            share = {"worker": job.index, "workers": job.workers, "seed": seed}
            batches = self._data.read(
                self._files,
                self._layout,
                training=True,
                batch_size=size,
                shuffle_buffer=_SHUFFLE_BUFFER,
                progress=reading,
                **share,
            )
        report = report_of(self._options)
        progress, start = ProgressBar(reading), time.monotonic()
        callbacks = [progress, report] if report else [progress]
        if job.workers == 1:  # a worker's share may well be of one class
            callbacks.append(LambdaCallback(on_epoch_end=lambda *_: self._check_classes(reading)))
        with progress.bar, wide_only_below(min_count, epochs, model.tables):
            if count:
                fit_annealed(
                    model, batches, math.ceil(count / size), epochs, decay, seed, callbacks
                )
            else:
                model.fit(batches, epochs, callbacks, seed)
        examples, skipped = self._add_up(progress.examples, reading)
        model.take_shared_weights()
        return {
            # Epochs that were chosen, and not asked for, do not make a file larger.
            "examples": examples if self._options["epochs"] else examples // epochs,
            "epochs": epochs,
            "min_count": min_count,
            "examples_per_s": round(examples / (time.monotonic() - start)),
            "skipped_lines": skipped,
            **({"profile": report.reports} if report else {}),
        }

    def _count(self) -> int:
        passes = self._passes()
        return sum(map(len, passes.read(passes.next_random(), mix=False)))

    def _add_up(self, trained: int, reading: Progress) -> tuple[int, int]:
        """All workers' examples and skipped lines."""
        binary = [name for name, kind in self._layout.tasks.items() if kind == "binary"]
        own = [(reading.positives_by_label or {}).get(name, 0) for name in binary]
        counts = [trained, reading.skipped_lines, reading.examples, *own]
        totals = self._job.sum("trained", counts, timeout=math.inf, survivors=True).tolist()
        examples, skipped, in_a_pass, *positives = totals
        if not in_a_pass:
            raise ValueError(f"No examples in {', '.join(self._files)}.")
        by_label = dict(zip(binary, positives, strict=True))
        self._check_classes(Progress(examples=in_a_pass, positives_by_label=by_label))
        return examples, skipped

    def _check_classes(self, read: Progress) -> None:
        """A later day may well be without a rare label's positives."""
        if self._resumed and read.positives_by_label:
            label, positives = max(read.positives_by_label.items(), key=lambda each: each[1])
            read = replace(read, positives_by_label={label: positives})
        read.require_both_classes()

    def _held_out(self) -> Any:
        files, group = self._options["validation"], self._options["group"]
        return batches_to_score(files, self._layout, self._data, group) if files else []


def _say(text: str) -> None:
    click.echo(text, err=True)
