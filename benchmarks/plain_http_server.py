"""The baseline for `tf-ps serve`: Python's own HTTP server around an exported SavedModel."""

import gc
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import tensorflow as tf

loaded = tf.saved_model.load(sys.argv[1])
signature = loaded.signatures["serving_default"]
dtypes = {
    name: spec.dtype.as_numpy_dtype
    for name, spec in signature.structured_input_signature[1].items()
}


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        rows, context = request["instances"], request.get("context", {})
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        columns |= {name: [value] * len(rows) for name, value in context.items()}
        output = signature(**{name: np.array(columns[name], kind) for name, kind in dtypes.items()})
        body = json.dumps({"predictions": output["output_0"].numpy().tolist()}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


ThreadingHTTPServer.request_queue_size = 1024
server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
gc.freeze()
print(f"listening on 127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
