"""Which servers have which partitions: the plan, and its home in etcd."""
