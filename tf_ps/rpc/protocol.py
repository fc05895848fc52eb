"""The services of protos/, and the rules for them that a .proto file cannot state."""

from tf_ps.protos import meeting_pb2, replication_pb2, tf_ps_pb2

SERVICE = tf_ps_pb2.DESCRIPTOR.services_by_name["TableService"]
COORDINATOR = meeting_pb2.DESCRIPTOR.services_by_name["Meeting"]
REPLICATION = replication_pb2.DESCRIPTOR.services_by_name["Replication"]

BUNDLES_SINCE = 2
DECAY_SINCE = 3
PROTOCOL = 4
STEP_CALLS = ("Pull", "Push", "Bundle")
# Keys of gRPC's metadata. An LSN is a log sequence number.
CALL_ID, LSN, REASON = "tf-ps-call", "tf-ps-receipt", "tf-ps-reason"
PARTITION = "tf-ps-partition"
LONGEST_WAIT = 5.0  # seconds, of a call to the coordinator

MAX_MESSAGE_BYTES = 65 << 20
MESSAGE_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
)


def staging_name(table_id: int) -> str:
    """The table in which the holder of a table's lock gathers rows for it."""
    return f"incoming.{table_id:x}"
