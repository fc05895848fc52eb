"""word2vec: its corpus, its model and its trained vectors. The vectors need no TensorFlow."""
