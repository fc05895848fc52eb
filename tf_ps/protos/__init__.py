"""The messages of protos/tf_ps.proto. setup.py generates them."""
