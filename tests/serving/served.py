"""A real `tf-ps serve`, and the commands that say what it should answer."""

import io
import json
import subprocess
import tempfile
import urllib.error
import urllib.request
from typing import NamedTuple

import numpy as np
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from tests.jobs import TF_PS
from tf_ps.cli.main import commands

PREDICT, INFER = "/v1/models/model:predict", "/v2/models/model/infer"


def command(*arguments):
    done = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def predicted(folder, file):
    lines = command("predict", folder, file)
    return np.loadtxt(io.StringIO(lines), delimiter=",", comments="prediction", ndmin=2)


class Reply(NamedTuple):
    status: int
    body: bytes
    headers: dict

    @property
    def json(self):
        return json.loads(self.body)


class Served:
    def __init__(self, folder, *flags, tls=None, token=None):
        self._command = [*TF_PS, "serve", *map(str, [folder, *flags]), "--listen=127.0.0.1:0"]
        self._tls, self._token = tls, token

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile("a+")
        self.process = subprocess.Popen(
            self._command, stdout=subprocess.PIPE, stderr=self._log, text=True
        )
        first = self.process.stdout.readline()
        assert first.startswith("listening on 127.0.0.1:"), self.log
        self.address, self.grpc_address = first.split()[-1], self.process.stdout.readline()[8:-1]
        return self

    def __exit__(self, *_):
        with self._log, self.process:
            self.process.terminate()
            assert self.process.wait(60) == 0 and "Traceback" not in self.log, self.log

    @property
    def log(self):
        with open(self._log.name) as file:
            return file.read()

    def ask(self, path, body=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        own = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        url = f"http{'s' * bool(self._tls)}://{self.address}{path}"
        request = urllib.request.Request(url, data, own | (headers or {}))
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._tls)
        )
        try:
            reply = opener.open(request, timeout=60)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return Reply(reply.status, reply.read(), dict(reply.headers))

    def predict(self, rows, **more):
        reply = self.ask(PREDICT, {"instances": rows, **more})
        assert reply.status == 200, reply.body
        return reply.json["predictions"]

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.ask("/metrics").body.decode())
            for sample in family.samples
            if sample.name == f"tf_ps_serve_{name}" and labels.items() <= sample.labels.items()
        )
