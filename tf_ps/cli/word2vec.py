"""`tf-ps word2vec`."""

import json
import math
import os
import time
import zlib
from collections.abc import Sequence
from itertools import count, takewhile
from typing import TYPE_CHECKING, Any

import click

import tf_ps
from tf_ps.cli.options.storage_option import storage_option
from tf_ps.cli.options.training_options import POSITIVE, check_log_dir, json_option, step_range
from tf_ps.cli.options.workers import job_of, servers_option, workers_option
from tf_ps.cli.output.tensorflow_output import import_tensorflow

if TYPE_CHECKING:
    from tf_ps.data import SkipGrams, Vocabulary
    from tf_ps.jobs.job import Job
    from tf_ps.models import SkipGram
    from tf_ps.word2vec.run import Word2VecRun

_RATES = {"adagrad": 0.2, "adam": 0.02, "sgd": 0.025}
# SGD steps by the sum over a batch, which overshoots for frequent rows in a larger one.
_SGD_BATCH_SIZE = 128
_PART_BYTES = 16 << 20  # well within a server's limit for a message
_MODEL_FLAGS = ("dim", "loss", "negatives", "power", "optimizer", "seed")
_CORPUS_FLAGS = ("batch_size", "window", "subsample", "shuffle_buffer", "seed")


@click.command(context_settings={"show_default": True})
@click.argument("corpus", nargs=-1, required=True, metavar="CORPUS...")
@click.option("--out", required=True, metavar="FILE", help="For the vectors.")
@click.option(
    "--binary/--text",
    default=None,
    help="Which of word2vec's formats. By default text, unless FILE ends in .bin or .bin.gz.",
)
@click.option("--dim", default=64, type=POSITIVE, help="The width of a word's vector.")
@click.option("--epochs", default=5, type=POSITIVE, help="The passes over the corpus.")
@click.option(
    "--loss",
    multiple=True,
    default=["negative"],
    type=click.Choice(["negative", "nce", "hierarchical"]),
    help="Negative sampling, noise-contrastive estimation or hierarchical sigmoid. Repeat the flag "
    "to add several.",
)
@click.option("--negatives", default=5, type=POSITIVE, help="Drawn for each pair of words.")
@click.option(
    "--power",
    default=0.75,
    type=click.FloatRange(0, 4),
    help="Negatives are drawn by their count to this power; 0 is uniform.",
)
@click.option("--max-code-length", default=40, type=POSITIVE, help="In the Huffman tree.")
@click.option("--window", default=5, type=POSITIVE, help="The largest distance within a pair.")
@click.option("--min-count", default=5, type=POSITIVE, help="Rarer words are dropped.")
@click.option(
    "--subsample",
    type=click.FloatRange(0),
    help="Words with a larger share of the corpus are thinned out; 0 keeps all. By default 1e-4, "
    "or 1/V for a small vocabulary of V words.",
)
@click.option("--vocabulary", metavar="FILE", help="Lines of `word count`, used as they are.")
@click.option("--save-vocabulary", metavar="FILE", help="Write such lines there.")
@click.option("--optimizer", default="adagrad", type=click.Choice(list(_RATES)))
@click.option(
    "--learning-rate",
    type=click.FloatRange(0, min_open=True),
    help="Under adam and sgd it falls linearly to 0. By default "
    + ", ".join(f"{rate} for {name}" for name, rate in _RATES.items())
    + ".",
)
@click.option(
    "--batch-size",
    type=POSITIVE,
    help="Words in a step, each with its context. By default up to 16384, by the size of the "
    f"corpus; for sgd, up to {_SGD_BATCH_SIZE}.",
)
@click.option("--shuffle-buffer", default=10_000_000, type=click.IntRange(0), help="In words.")
@click.option("--seed", default=0, type=click.IntRange(0, 2**31 - 1))
@servers_option
@workers_option
@click.option("--table", default="words", help="How the tables' names begin on the servers.")
@click.option("--checkpoint", metavar="DIR", help="Save the run there after each pass.")
@click.option("--save-every", metavar="STEPS", type=POSITIVE, help="And every so many steps.")
@click.option("--resume", is_flag=True, help="Go on from the checkpoint, if it holds a run.")
@click.option(
    "--profile",
    metavar="FIRST-LAST",
    callback=step_range,
    help="Profile these steps for TensorBoard.",
)
@click.option("--profile-dir", default="profile", metavar="DIR", help="For that profile.")
@storage_option
@json_option
def word2vec(corpus: Sequence[str], out: str, as_json: bool, **flags: Any) -> None:
    """Train skip-gram word vectors on CORPUS: plain or compressed UTF-8 text, which is streamed."""
    if not flags["checkpoint"] and (flags["resume"] or flags["save_every"]):
        raise click.UsageError("--resume and --save-every need --checkpoint DIR.")
    with job_of(flags["servers"], flags["workers"]) as job:
        job.restart_together()  # from the checkpoint: only the chief's place in the text is saved
        import_tensorflow()
        if job.is_chief:
            _check_outputs(corpus, out, flags)
        text = _read(corpus, job, flags)
        model, run = _begin(text, job, flags)
        result = {"vocabulary": len(text.vocabulary), **_train(run, job, flags)}
        if not job.is_chief:
            return
        vectors = tf_ps.WordVectors(text.vocabulary.words, model.vectors())
        vectors.save(out, binary=flags["binary"], storage_options=flags["storage_options"])
    if as_json:
        click.echo(json.dumps(result))
    else:
        click.echo(
            f"Wrote {result['vocabulary']:,} vectors to {out}. Trained on {result['words']:,} "
            f"words at {result['words_per_s']:,} a second."
        )


def _check_outputs(corpus: Sequence[str], out: str, flags: dict[str, Any]) -> None:
    """Mistakes in these should neither wait for the end of training nor cost the corpus."""
    from tf_ps.data.io.files import list_files
    from tf_ps.storage.filesystem import resolve
    from tf_ps.storage.replacing import check_writable

    options = flags["storage_options"]

    def real(path: str) -> str:
        return os.path.realpath(resolve(path, options)[1])

    if real(out) in map(real, filter(None, [flags["vocabulary"], flags["save_vocabulary"]])):
        raise ValueError(f"{out} is the vocabulary, and would be overwritten.")
    inputs = {os.path.realpath(source.path) for source in list_files(corpus, options)}
    for path in filter(None, [out, flags["save_vocabulary"]]):
        if real(path) in inputs:
            raise ValueError(f"{path} is part of the corpus, and would be overwritten.")
        check_writable(path, options)
    if flags["profile"]:
        check_log_dir(flags["profile_dir"])


def _vocabulary(corpus: Sequence[str], job: "Job", flags: dict[str, Any]) -> "Vocabulary":
    """The chief's, so that all workers mean the same word by a key."""
    from tf_ps.data import Vocabulary
    from tf_ps.word2vec.vocabulary import vocabulary_from_text, vocabulary_text

    if not job.is_chief:
        parts = (job.wait_for(f"vocabulary {i}", sender=0, timeout=math.inf) for i in count())
        packed = b"".join(takewhile(bool, parts))
        return vocabulary_from_text(zlib.decompress(packed), "The chief's vocabulary")
    options = {"storage_options": flags["storage_options"]}
    if flags["vocabulary"]:
        found = Vocabulary.load(flags["vocabulary"], **options)
    else:
        found = Vocabulary.count(corpus, flags["min_count"], **options)
    click.echo(f"{len(found):,} different words occur {found.counts.sum():,} times.", err=True)
    if job.workers > 1:
        packed = zlib.compress(vocabulary_text(found), 1)
        # An empty part ends it.
        for i, start in enumerate(range(0, len(packed) + _PART_BYTES, _PART_BYTES)):
            job.announce(f"vocabulary {i}", packed[start : start + _PART_BYTES])
    return found


def _read(corpus: Sequence[str], job: "Job", flags: dict[str, Any]) -> "SkipGrams":
    text = tf_ps.data.SkipGrams(
        corpus,
        _vocabulary(corpus, job, flags),
        worker=job.index,
        workers=job.workers,
        **{name: flags[name] for name in (*_CORPUS_FLAGS, "storage_options")},
    )
    if flags["optimizer"] == "sgd" and not flags["batch_size"]:
        text.batch_size = min(text.batch_size, _SGD_BATCH_SIZE)
    return text


def _begin(
    text: "SkipGrams", job: "Job", flags: dict[str, Any]
) -> tuple["SkipGram", "Word2VecRun"]:
    from tf_ps.word2vec.checkpoint import Checkpoint
    from tf_ps.word2vec.run import Word2VecRun

    flags = {**flags, "loss": sorted(set(flags["loss"]))}
    model = tf_ps.models.SkipGram(
        text.vocabulary.counts.clip(1),  # Paddle's dictionaries may have an <UNK> that never occurs
        max_code_length=flags["max_code_length"],
        cluster=job.cluster,
        name=flags["table"],
        **{name: flags[name] for name in _MODEL_FLAGS},
    )
    options = flags["storage_options"]
    checkpoint = Checkpoint(flags["checkpoint"], options) if flags["checkpoint"] else None
    settings = {name: flags[name] for name in (*_MODEL_FLAGS, *_CORPUS_FLAGS)}
    run = Word2VecRun(model, text, settings, checkpoint, job)
    run.begin(flags["resume"])
    if job.is_chief and run.position.steps:
        click.echo(f"Resuming after step {run.position.steps:,}.", err=True)
    if job.is_chief and flags["save_vocabulary"]:
        text.vocabulary.save(flags["save_vocabulary"], storage_options=options)
    return model, run


def _train(run: "Word2VecRun", job: "Job", flags: dict[str, Any]) -> dict[str, Any]:
    from tf_ps.cli.output.word2vec_output import follow, profiled

    rate = flags["learning_rate"] or _RATES[flags["optimizer"]]
    decays = flags["optimizer"] != "adagrad"  # which slows down by itself
    statuses = run.train(flags["epochs"], rate, decays, flags["save_every"])
    if job.is_chief and flags["profile"]:
        first, last = flags["profile"]
        statuses = profiled(statuses, run.position.steps, first, last, flags["profile_dir"])
    start = time.monotonic()
    end = follow(statuses, flags["epochs"], quiet=not job.is_chief)
    words = end.words if end else 0
    return {
        "words": words,
        "words_per_s": round(words / (time.monotonic() - start)),
        "steps": run.position.steps,
        "loss": end.loss if end else None,
    }
