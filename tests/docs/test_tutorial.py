"""The tutorial works as it is written, and nothing in it warns."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TEXT = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()


@pytest.mark.slow
def test_the_tutorial_runs_from_a_file_to_daily_training(tmp_path):
    for name, content in re.findall(r'```\w+ title="(.*?)"\n(.*?)```', TEXT, re.S):
        (tmp_path / name).write_text(content)
    commands = "".join(re.findall(r"```sh\n(.*?)```", TEXT, re.S))
    script = f"ip link set lo up; trap 'echo FAILED: $BASH_COMMAND' ERR\n{commands}"
    quiet = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    # Its ports are fixed, so it gets a network of its own. What it starts ends with it.
    apart = ["unshare", "-rnpf", "--kill-child", "--mount-proc"]
    said = subprocess.run(
        ["timeout", "-sKILL", "300", *apart, "bash", "-c", script],
        cwd=tmp_path,
        env={**quiet, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout
    print(said)
    assert re.findall("FAILED: .*", said) == ["FAILED: wait $FIRST 2> /dev/null"]  # the kill -9
    assert not re.findall(r'(?im)^.*(?:warning|error[:"]|traceback).*|^[IWE]\d{4} .*', said)
    assert 0.7 < float(re.search(r"(?i)auc\W+(0\.\d+)", said)[1]) < 0.74
    assert re.search(r'"predictions":\[\[0\.\d+\],\[0\.\d+\]\]', said)
    assert '"release":"20240504/base"' in said
