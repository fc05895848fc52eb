"""Skip-gram's speed and quality: tf_ps beside gensim and stock TensorFlow.

    python benchmarks/bench_word2vec.py CORPUS --pairs wordsim353.tsv --analogies questions.txt

Each system trains in a process of its own, on the same uncompressed text, at the same width,
window, minimum count and subsampling. Speed is the known words read per second of training, before
subsampling. Counting the vocabulary and writing the vectors are not timed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

import tf_ps
from tf_ps.word2vec.evaluation import score_analogies, score_pairs

DIM, WINDOW, NEGATIVES, MIN_COUNT, SUBSAMPLE = 64, 5, 5, 5, 1e-4
OURS = {
    "tf_ps": [],
    "tf_ps-1-server": ["--servers=1"],
    "tf_ps-2x2": ["--servers=2", "--workers=2"],
}
STOCK_BATCH_SIZES = {"stock-adagrad": 4096, "stock-sgd": 2048}  # the faster on a sample
SYSTEMS = [*OURS, "gensim", *STOCK_BATCH_SIZES]


def train_gensim(options):
    from gensim.models import Word2Vec

    hierarchical = options.loss == "hierarchical"
    model = Word2Vec(
        vector_size=DIM,
        window=WINDOW,
        min_count=MIN_COUNT,
        sample=SUBSAMPLE,
        sg=1,
        hs=int(hierarchical),
        negative=0 if hierarchical else NEGATIVES,
        workers=2,
        seed=options.seed,
    )
    # `corpus_file` is its fastest way: the threads read without the GIL.
    model.build_vocab(corpus_file=options.corpus)
    start = time.monotonic()
    total = model.corpus_total_words
    model.train(corpus_file=options.corpus, total_words=total, epochs=options.epochs)
    seconds = time.monotonic() - start
    return model.wv.index_to_key, model.wv.vectors, model.wv.expandos["count"].sum(), seconds


def train_stock(options):
    """Variables, gathers and sparse updates in one tf.function. It gets tf_ps's text pipeline."""
    import tensorflow as tf

    tf.random.set_seed(options.seed)
    vocabulary = tf_ps.data.Vocabulary.count(options.corpus, MIN_COUNT)
    size, shares = len(vocabulary), vocabulary.counts**0.75
    # word2vec's own way to draw by count: a table in which each word has its share of the places.
    places = (np.arange(1 << 21) + 0.5) / (1 << 21)
    noise = tf.constant(np.searchsorted(np.cumsum(shares / shares.sum()), places), tf.int32)
    tables = [
        tf.Variable(tf.random.uniform([size, DIM], -0.5 / DIM, 0.5 / DIM)),
        tf.Variable(tf.zeros([size, DIM])),
    ]
    accumulators = [tf.Variable(tf.fill([size, DIM], 0.1)) for _ in tables]
    signs = tf.constant([-1.0] + [1.0] * NEGATIVES)

    @tf.function(reduce_retracing=True)
    def step(words, contexts, left):
        pairs = tf.where(contexts >= 0)
        drawn = tf.random.uniform([tf.shape(pairs)[0], NEGATIVES], 0, len(places), tf.int32)
        outputs = tf.concat([tf.gather_nd(contexts, pairs)[:, None], tf.gather(noise, drawn)], 1)
        with tf.GradientTape() as tape:
            centres = tf.gather(tables[0], tf.gather(words, pairs[:, 0]))
            logits = tf.reduce_sum(tf.gather(tables[1], outputs) * centres[:, None], 2)
            loss = tf.reduce_sum(tf.nn.softplus(logits * signs))
        for table, sums, slices in zip(
            tables, accumulators, tape.gradient(loss, tables), strict=True
        ):
            if options.train == "stock-sgd":
                table.scatter_add(tf.IndexedSlices(-0.025 * left * slices.values, slices.indices))
                continue
            keys, index = tf.unique(slices.indices)
            tf.raw_ops.ResourceSparseApplyAdagrad(
                var=table.handle,
                accum=sums.handle,
                lr=0.2,
                grad=tf.math.unsorted_segment_sum(slices.values, index, tf.size(keys)),
                indices=keys,
            )

    text = tf_ps.data.SkipGrams(
        options.corpus, vocabulary, window=WINDOW, subsample=SUBSAMPLE, seed=options.seed
    )
    batch_size = options.stock_batch_size or STOCK_BATCH_SIZES[options.train]
    start = time.monotonic()
    for epoch in range(options.epochs):
        for batch in text._batches(epoch, batch_size):
            left = np.array(1 - (epoch + batch.done) / options.epochs, np.float32)
            step(batch.words, batch.contexts, left)
    return vocabulary.words, tables[0].numpy(), vocabulary.counts.sum(), time.monotonic() - start


def measure(system, corpus, out, options):
    flags = [f"--{name}={getattr(options, name)}" for name in ("loss", "epochs", "seed")]
    if system in OURS:
        command = ["-m", "tf_ps", "word2vec", "--json", f"--subsample={SUBSAMPLE}", *OURS[system]]
    else:
        command = [
            __file__,
            f"--train={system}",
            f"--stock-batch-size={options.stock_batch_size or 0}",
        ]
    start = time.monotonic()
    done = subprocess.run(
        [sys.executable, *command, corpus, f"--out={out}", *flags], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    speed = json.loads(done.stdout.splitlines()[-1])["words_per_s"]
    result = {"words_per_s": speed, "whole_command_s": round(time.monotonic() - start, 1)}
    vectors = tf_ps.WordVectors.load(out)
    for path in options.pairs:
        result[Path(path).stem] = round(score_pairs(vectors, path).value, 3)
    if options.analogies:
        result["analogies"] = round(score_analogies(vectors, options.analogies, 30_000).value, 3)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus")
    parser.add_argument("--pairs", nargs="*", default=[], help="Files of `word word score`.")
    parser.add_argument("--analogies", help="A file of `a b c d`.")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--loss", choices=["negative", "hierarchical"], default="negative")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stock-batch-size", type=int, help=f"By default {STOCK_BATCH_SIZES}.")
    parser.add_argument("--train", choices=SYSTEMS, help=argparse.SUPPRESS)
    parser.add_argument("--out", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train = train_gensim if options.train == "gensim" else train_stock
        words, vectors, read, seconds = train(options)
        tf_ps.WordVectors(words, vectors).save(options.out)
        print(json.dumps({"words_per_s": round(read * options.epochs / seconds)}))
        return
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus.txt")
        corpus.write_bytes(pa.input_stream(options.corpus).read())
        for system in options.systems:
            if system.startswith("stock") and options.loss == "hierarchical":
                continue
            result = measure(system, corpus, Path(scratch, "vectors.bin"), options)
            print(json.dumps({"system": system, "loss": options.loss, **result}), flush=True)


if __name__ == "__main__":
    main()
