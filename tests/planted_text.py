"""A small corpus with planted structure: each line draws its words from one topic."""

import numpy as np

TOPICS = ["cat", "café", "кошка", "猫", "Straße", "🐈", "a,b", '"q"']
WORDS_IN_TOPIC = 12


def planted_text(lines=4000, seed=0):
    random = np.random.default_rng(seed)
    shares = 1 / np.arange(2, WORDS_IN_TOPIC + 2)
    text = []
    for topic in random.choice(TOPICS, lines):
        words = [f"{topic}_{n}" for n in random.choice(len(shares), 9, p=shares / shares.sum())]
        text.append(" ".join([*words[:4], "the", *words[4:]]))
    return "\n".join(text) + "\n"


def purity(vectors):
    """The share of each word's nearest words that are of its topic. By chance it is 0.12."""
    return np.mean(
        [
            other.split("_")[0] == word.split("_")[0]
            for word in vectors.words
            if word != "the"
            for other, _ in vectors.nearest(word, WORDS_IN_TOPIC - 1)
        ]
    )
