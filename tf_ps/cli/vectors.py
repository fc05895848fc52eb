"""`tf-ps vectors`."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import tf_ps
from tf_ps.cli.options.storage_option import storage_option

if TYPE_CHECKING:
    from tf_ps.storage.files import StorageOptions

_file = click.argument("file")
_count = click.option(
    "--count", "-n", default=10, type=click.IntRange(1), show_default=True, help="How many words."
)


@click.group()
def vectors() -> None:
    """Query word vectors in word2vec's text or binary format."""


def _typed(word: str) -> str:
    """In an ASCII locale Python leaves the other bytes of an argument undecoded."""
    return word.encode(errors="surrogateescape").decode(errors="replace")


def _print(ranked: Sequence[tuple[str, float]]) -> None:
    for word, cosine in ranked:
        click.echo(f"{word}\t{cosine:.4f}")


@vectors.command()
@_file
@click.argument("word")
@_count
@storage_option
def nearest(file: str, word: str, count: int, **options: Any) -> None:
    """Print the words nearest to WORD, with their cosines."""
    _print(tf_ps.WordVectors.load(file, **options).nearest(_typed(word), count))


@vectors.command()
@_file
@click.argument("words", nargs=2, metavar="WORD WORD")
@storage_option
def similarity(file: str, words: tuple[str, str], **options: Any) -> None:
    """Print the cosine of two words."""
    click.echo(f"{tf_ps.WordVectors.load(file, **options).similarity(*map(_typed, words)):.4f}")


@vectors.command()
@_file
@click.argument("words", nargs=3, metavar="A B C")
@_count
@storage_option
def analogy(file: str, words: tuple[str, str, str], count: int, **options: Any) -> None:
    """Print what is to C as B is to A: `man king woman` should give queen."""
    a, b, c = map(_typed, words)
    _print(tf_ps.WordVectors.load(file, **options).analogy(a, b, c, count))


@vectors.command()
@_file
@click.option("--pairs", metavar="FILE", help="Lines of `word word score`, such as WordSim-353.")
@click.option("--analogies", metavar="FILE", help="Lines of `a b c d`, as in questions-words.txt.")
@click.option(
    "--candidates",
    default=30_000,
    type=click.IntRange(4),
    show_default=True,
    help="Analogies are answered among this many of the first words.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the scores as one JSON object.")
@storage_option
def evaluate(
    file: str,
    pairs: str | None,
    analogies: str | None,
    candidates: int,
    as_json: bool,
    storage_options: "StorageOptions",
) -> None:
    """Score the vectors on test sets, without regard to case."""
    from tf_ps.word2vec.evaluation import score_analogies, score_pairs

    if not pairs and not analogies:
        raise click.UsageError("Give --pairs, --analogies or both.")
    loaded, scores = tf_ps.WordVectors.load(file, storage_options=storage_options), {}
    if pairs:
        scores["spearman"] = score_pairs(loaded, pairs, storage_options)
    if analogies:
        scores["accuracy"] = score_analogies(loaded, analogies, candidates, storage_options)
    if as_json:
        click.echo(json.dumps({name: score._asdict() for name, score in scores.items()}))
        return
    for name, (value, used, total) in scores.items():
        items = "pairs" if name == "spearman" else "analogies"
        click.echo(
            f"{name.title()} {value:.4f} on the {used:,} of {total:,} {items} that are known"
        )
