"""The private members of Keras and TensorFlow that tf_ps uses, and its ways into their objects."""
