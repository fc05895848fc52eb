import itertools
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from gensim.models import KeyedVectors

import tf_ps
from tests import jobs
from tests.object_store import object_store  # noqa: F401
from tests.planted_text import planted_text, purity
from tests.support import run_cli
from tf_ps.cli.word2vec import word2vec
from tf_ps.storage.replacing import replacing
from tf_ps.word2vec.checkpoint import Checkpoint

STORED = Path(__file__).parents[1] / "formats" / "word2vec_v1"
SHORT = ["--dim=8", "--epochs=2", "--batch-size=2048", "--shuffle-buffer=9000"]
BOTH = ["--loss=negative", "--loss=hierarchical"]


@pytest.fixture(autouse=True)
def in_a_folder_with_a_corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    Path("corpus.txt").write_text(planted_text(), "utf-8")


def train(*flags, corpus="corpus.txt", out="out.txt"):
    """In this process, which spares importing TensorFlow again."""
    arguments = [str(corpus), f"--out={out}", "--json", *flags]
    done = CliRunner().invoke(word2vec, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout.splitlines()[-1]), done.output


@pytest.mark.slow
def test_the_defaults_find_the_topics_and_gensim_loads_the_file():
    done = run_cli("word2vec", "corpus.txt", "--out", "vectors.txt")
    assert done.stdout.startswith("Wrote 97 vectors to vectors.txt. Trained on 200,000 words at")
    assert "Pass 5/5: loss " in done.stderr and " words/s" in done.stderr
    theirs = KeyedVectors.load_word2vec_format("vectors.txt")
    assert theirs.vectors.shape == (97, 64) and theirs.index_to_key[0] == "the"
    assert purity(tf_ps.WordVectors(theirs.index_to_key, theirs.vectors)) > 0.95


@pytest.mark.parametrize(
    "flags",
    [["--loss=hierarchical", "--optimizer=sgd"], ["--loss=nce", "--power=0", "--optimizer=adam"]],
)
def test_other_losses_and_optimisers_learn_at_their_default_rates(flags):
    train("--epochs=2", *flags, out="out.bin")
    assert KeyedVectors.load_word2vec_format("out.bin", binary=True).vectors.shape == (97, 64)
    assert purity(tf_ps.WordVectors.load("out.bin")) > 0.95


def test_a_saved_dictionary_and_servers_give_the_same_vectors(on_servers):
    train(*SHORT, "--save-vocabulary=dict")
    servers = "--servers=" + ",".join(on_servers(2).addresses)
    train(*SHORT, "--vocabulary=dict", servers, out="again.txt")
    assert Path("again.txt").read_bytes() == Path("out.txt").read_bytes()
    with pytest.raises(tf_ps.TableError, match="have rows in words, words_negative"):
        train(*SHORT, servers)


@pytest.mark.parametrize(("saves", "resumed_at"), [(3, (0, 10)), (6, (1, 0))])
def test_a_run_that_dies_within_a_save_resumes_to_the_same_bits(monkeypatch, saves, resumed_at):
    flags = [*SHORT, *BOTH, "--optimizer=adam"]
    whole, _ = train(*flags, out="whole.txt")
    flags += ["--checkpoint=run", "--save-every=5", "--resume"]
    save, calls = tf_ps.Table.save, itertools.count()

    def save_or_die(table, path):
        if next(calls) > 3 * saves:  # with one of the next save's three tables written
            raise SystemError
        save(table, path)

    with monkeypatch.context() as patch, pytest.raises(SystemError):
        patch.setattr(tf_ps.Table, "save", save_or_die)
        train(*flags)
    assert not Path("out.txt").exists()
    position = Checkpoint("run").read().position
    # Saves come at the start, at each fifth step, and after each pass.
    assert (position.passes, position.batches) == resumed_at
    rest, output = train(*flags)
    assert f"Resuming after step {position.steps}." in output
    assert rest["steps"] == whole["steps"] and 0 < rest["words"] < whole["words"]
    assert Path("out.txt").read_bytes() == Path("whole.txt").read_bytes()
    assert len(os.listdir("run")) == 2 + 3
    assert train(*flags, out="again.txt")[0]["words"] == 0
    assert Path("again.txt").read_bytes() == Path("whole.txt").read_bytes()


def test_a_checkpoint_is_neither_overwritten_nor_resumed_under_other_settings():
    train(*SHORT, "--checkpoint=run")
    before = Path("run/run.json").read_text()
    with pytest.raises(ValueError, match=r"holds an earlier run. Go on with it by --resume"):
        train(*SHORT, "--checkpoint=run")
    with pytest.raises(ValueError, match="had window 5, not 3"):
        train(*SHORT, "--checkpoint=run", "--resume", "--window=3")
    Path("other.txt").write_text(planted_text(seed=1), "utf-8")
    with pytest.raises(ValueError, match=r"had corpus bytes .*; vocabulary"):
        train(*SHORT, "--checkpoint=run", "--resume", corpus="other.txt")
    assert Path("run/run.json").read_text() == before
    assert train(*SHORT, "--checkpoint=run", "--resume", "--epochs=3")[0]["words"] == 40_000
    for text, message in [(before[:50], "damaged"), (before.replace('n": 1', 'n": 2'), "newer")]:
        Path("run/run.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            train(*SHORT, "--checkpoint=run", "--resume")


def test_the_stored_sample_resumes():
    shutil.copytree(STORED / "run", "run")
    flags = ["--dim=2", *BOTH, "--checkpoint=run", "--resume"]
    train(*flags, "--epochs=1", corpus=STORED / "corpus.txt")
    assert Path("out.txt").read_bytes() == (STORED / "vectors.txt").read_bytes()
    assert train(*flags, "--epochs=2", corpus=STORED / "corpus.txt")[0]["words"] > 0


def test_a_range_of_steps_is_profiled():
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    _, output = train(*SHORT, "--profile=3-6", "--profile-dir=trace")
    assert "The profile of steps 3 to 6 is in trace." in output
    (file,) = Path("trace").rglob("*.xplane.pb")
    names = [
        plane.event_metadata[event.metadata_id].name
        for plane in XSpace.FromString(file.read_bytes()).planes
        for line in plane.lines
        for event in line.events
    ]
    assert sum(name.endswith(":TfPsLogisticLoss") for name in names) == 4
    assert "is not taken" in train(*SHORT, "--profile=900-901")[1]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", [], "The corpus is empty"),
        ("a b c", [], "too small to train"),
        ("a\nb\n" * 9, [], "nothing to train on"),
        ("a b c d " * 9, ["--loss=hierarchical", "--max-code-length=1"], "is 2 long, over the max"),
        ("a b " * 9, ["--out=bad.txt"], "part of the corpus, and would be overwritten"),
        ("a b " * 9, ["--vocabulary=./out.txt"], "is the vocabulary, and would be overwritten"),
        ("a b " * 9, ["--out=."], "it is a folder"),
        ("a b " * 9, ["--out=corpus.txt/vectors"], "Cannot write corpus.txt/vectors"),
        ("a b " * 9, ["--checkpoint=corpus.txt"], "corpus.txt"),
        ("a b " * 9, ["--vocabulary=bad.txt"], "bad.txt, line 1: expected a word and its count"),
    ],
)
def test_bad_input_is_named_and_no_file_is_written(text, flags, message):
    Path("bad.txt").write_text(text)
    with pytest.raises((ValueError, OSError), match=message):
        train(*flags, corpus="bad.txt")
    assert sorted(os.listdir()) == ["bad.txt", "corpus.txt"] and Path("bad.txt").read_text() == text


def test_a_rising_loss_is_reported():
    with pytest.warns(UserWarning, match="The loss has risen"):
        train("--epochs=1", "--optimizer=sgd", "--batch-size=4096", "--loss=hierarchical")


@pytest.mark.slow
def test_bytes_that_are_not_utf8_end_the_command_with_one_message():
    Path("latin.txt").write_bytes("un café".encode("cp1252"))
    done = run_cli("word2vec", "latin.txt", "--out=out.txt", check=False)
    assert done.returncode == 1
    assert "Error: latin.txt, line 1 (byte 7): 0xe9 is not UTF-8." in done.stderr


@pytest.mark.slow
def test_a_terminal_gets_a_bar():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "tf_ps", "word2vec", "corpus.txt", "--out=out.txt", *SHORT]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):  # how a terminal ends
            while True:
                shown += os.read(ours, 4096)
    os.close(ours)
    assert process.returncode == 0
    assert all(part in shown.decode() for part in ("━", "100%", "loss", "words/s"))


@pytest.mark.slow
def test_two_workers_on_two_servers_share_the_corpus_and_only_the_chief_writes():
    command = [*jobs.TF_PS, "word2vec", "corpus.txt", "--out=out.txt", "--epochs=2", "--json"]
    done = jobs.run([*command, "--workers=2", "--servers=2", "--checkpoint=run", "--save-every=50"])
    (line,) = done.stdout.splitlines()
    assert json.loads(line)["words"] == 2 * 40_000
    assert "\nPass 2/2" in done.stderr and "[worker 1] Pass" not in done.stderr
    assert purity(tf_ps.WordVectors.load("out.txt")) > 0.95
    saved = Checkpoint("run").read()
    rows = tf_ps.Table.open(f"run/embedding-{saved.slot}", cluster=tf_ps.embedded())
    assert (rows.lookup(range(97)) == tf_ps.WordVectors.load("out.txt").vectors).all()
    # Subsampling keeps about 0.87 of the words.
    assert saved.position.passes == 2 and 0.8 < rows.stats()["show"] / 80_000 < 0.95


@pytest.mark.slow
def test_a_job_whose_worker_is_killed_goes_on_from_its_checkpoint():
    worker = ["sh", "-c", 'echo $$ >> pids; exec "$@"', "-", *jobs.TF_PS, "word2vec", "corpus.txt"]
    flags = ["--out=out.txt", "--epochs=8", "--checkpoint=run", "--resume"]
    command = [*jobs.TF_PS, "launch", "--workers=2", "--restarts=1", "--", *worker, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        jobs.wait_until(lambda: (saved := Checkpoint("run").read()) and saved.position.passes)
        os.kill(int(Path("pids").read_text().split()[1]), signal.SIGKILL)
        log = job.communicate(timeout=400)[1]
    assert job.returncode == 0, log
    assert "Restarting all workers" in log and "Resuming after step" in log
    assert purity(tf_ps.WordVectors.load("out.txt")) > 0.95


@pytest.mark.slow
@pytest.mark.soak
def test_the_corpus_the_checkpoint_and_the_vectors_may_be_in_an_object_store(object_store):  # noqa: F811
    url, options = object_store
    with replacing(f"{url}/corpus.txt.gz", options) as file:
        file.write(Path("corpus.txt").read_bytes())
    flags = [*SHORT, f"--checkpoint={url}/run", "--resume"]
    flags += [f"--storage-option={name}={value}" for name, value in options.items()]
    for epochs in (1, 2):
        there = {"corpus": f"{url}/corpus.txt.gz", "out": f"{url}/vectors.bin"}
        assert train(*flags, f"--epochs={epochs}", **there)[0]["words"] == 40_000
    train(*SHORT)
    stored = tf_ps.WordVectors.load(f"{url}/vectors.bin", storage_options=options)
    assert (stored.vectors == tf_ps.WordVectors.load("out.txt").vectors).all()
