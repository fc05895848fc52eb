"""Where tables live: in this process, or on servers.

Start at `cluster`. It holds a `connection`, which is `embedded` or `remote`. A remote one reaches
each server through a `peer`. `processes` and `local_replicas` start servers on this machine.
"""
