"""A server under etcd, with copies of many partitions. See protos/replication.proto."""
