import json
import os

import numpy as np
import pytest
from gensim.models import KeyedVectors

from tests.support import run_cli, run_python
from tf_ps import WordVectors
from tf_ps.word2vec import formats
from tf_ps.word2vec.evaluation import score_analogies, score_pairs

WORDS = ["the", "café", "猫", "🐈", '"a,b"', "1.5", "nan", *(f"w{i}" for i in range(33))]


@pytest.fixture
def vectors():
    return WordVectors(WORDS, np.random.default_rng(0).normal(size=(40, 5)))


def in_gensim(vectors):
    theirs = KeyedVectors(vectors.vectors.shape[1])
    theirs.add_vectors(list(vectors.words), vectors.vectors)
    return theirs


@pytest.mark.parametrize("name", ["v.txt", "v.bin", "v.txt.gz", "v.bin.gz"])
def test_files_go_to_and_from_gensim_bit_for_bit(vectors, name, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_VALUES_AT_ONCE", 35)
    vectors.vectors[1] = [0, 1e-38, -3e38, 1 / 3, 1e-45]
    path, binary = tmp_path / name, ".bin" in name
    vectors.save(path)
    theirs = KeyedVectors.load_word2vec_format(str(path), binary=binary)
    assert theirs.index_to_key == WORDS and (theirs.vectors == vectors.vectors).all()
    for _ in ("ours", "theirs"):
        loaded = WordVectors.load(path)
        assert loaded.words == vectors.words and (loaded.vectors == vectors.vectors).all()
        theirs.save_word2vec_format(str(path), binary=binary)
    assert [file.name for file in tmp_path.iterdir()] == [name]


def test_binary_vectors_are_never_taken_for_text():
    random = np.random.default_rng(0)
    for dim in (2, 3, 64):
        for row in np.float32(random.normal(size=(3000, 1, dim))):
            assert (formats.parse(b"1 %d\na %s\n" % (dim, row.tobytes()))[1] == row).all()


@pytest.mark.parametrize(
    "data",
    [
        b"2 2\na 1 2 \nb 3 4 \n",
        b"\xef\xbb\xbf2 2\r\na 1 2\r\n\r\nb 3e0 4.0",
        b"2\t2\na\t1\t2\nb 3 4",
    ],
)
def test_text_from_other_writers_loads(data, tmp_path):
    (tmp_path / "v").write_bytes(data)
    assert WordVectors.load(tmp_path / "v").vectors.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "does not begin with the number of words"),
        (b"a 1 2\nb 3 4\n", "does not begin with the number of words"),
        (b"999999999999 300\na 1\n", "too short"),
        (b"3 2\na 1 2\nb 3 4\n", "announces 3 words, but ends after 2"),
        (b"1 2\na 1 2\nb 3 4\n", "line 3 is beyond"),
        (b"2 2\na 1\nb 3 4\n", "line 2 has 1 numbers, not 2"),
        (b"2 2\na 1 2\nb 3,5 4\n", "line 3: could not convert"),
        (b"1 2\na 1 nan\n", "'a' is not finite"),
        (b"1 2\ncaf\xe9 1 2\n", "is not UTF-8"),
        (b"2 1\na \0\0\0\0b \0\0", "ends after 1"),
        (b"1 1\na \0\0\0\0b \0\0\0\0", "goes on after"),
    ],
)
def test_a_damaged_file_is_refused(data, message, tmp_path):
    (tmp_path / "v").write_bytes(data)
    with pytest.raises(ValueError, match=f"v is not in word2vec's format: .*{message}"):
        WordVectors.load(tmp_path / "v")


def test_a_failed_save_keeps_the_earlier_file(vectors, tmp_path, monkeypatch):
    def fill_the_disk(file, *_):
        file.write(b"40 5\n")
        raise OSError(28, "full")

    vectors.save(tmp_path / "v")
    for word in ("new york", "york\t", "\nyork"):
        with pytest.raises(ValueError, match=r"cannot hold the word '.*york"):
            WordVectors([word], [[1]]).save(tmp_path / "v")
    monkeypatch.setattr(formats, "write", fill_the_disk)
    with pytest.raises(OSError, match=r"Cannot write .*v: No space left"):
        vectors.save(tmp_path / "v")
    assert len(WordVectors.load(tmp_path / "v")) == 40 and len(list(tmp_path.iterdir())) == 1


def test_queries_agree_with_gensim(vectors):
    theirs = in_gensim(vectors)
    assert vectors.similarity("猫", "w3") == pytest.approx(theirs.similarity("猫", "w3"), abs=1e-6)
    for ours, expected in [
        (vectors.nearest("cafe\u0301", 99), theirs.most_similar("café", topn=99)),
        (vectors.analogy("w1", "w2", "w3"), theirs.most_similar(["w2", "w3"], ["w1"])),
    ]:
        assert list(dict(ours)) == list(dict(expected))
        assert dict(ours) == pytest.approx(dict(expected), abs=1e-6)
    with pytest.raises(ValueError, match=r"'The' is not among the 40 words. Did you mean 'the'\?"):
        vectors.nearest("The")


def test_scores_agree_with_gensim(vectors, tmp_path):
    random, theirs = np.random.default_rng(1), in_gensim(vectors)
    words = [*WORDS[7:], "unknown", "CAFÉ"]
    pairs = [[*random.choice(words, 2, False), str(random.integers(9))] for _ in range(40)]
    questions = [" ".join(random.choice(words, 4, False)) for _ in range(2000)]
    (tmp_path / "pairs").write_text("# A test\n" + "\n".join(map("\t".join, pairs)), "utf-8")
    (tmp_path / "questions").write_text(": all\n" + "\n".join(questions), "utf-8")
    _, spearman, unknown = theirs.evaluate_word_pairs(str(tmp_path / "pairs"))
    expected = pytest.approx((spearman[0], 40 - 0.4 * unknown, 40))
    assert score_pairs(vectors, tmp_path / "pairs") == expected
    for separator in (",", ";", " "):
        lines = map(separator.join, [["one", "other", "score"], *pairs])
        (tmp_path / "sheet").write_text("\r\n".join(lines).replace("É", "E\u0301"), "utf-8-sig")
        assert score_pairs(vectors, tmp_path / "sheet") == expected
    accuracy, _ = theirs.evaluate_word_analogies(str(tmp_path / "questions"), restrict_vocab=30)
    assert score_analogies(vectors, tmp_path / "questions", 30).value == accuracy > 0


@pytest.mark.parametrize(
    ("text", "message"),
    [("w1 w2 3\nw1 w3 much", "line 2: expected two words and a score"), ("x y 1", "0 of the 1")],
)
def test_a_bad_test_set_is_refused(vectors, tmp_path, text, message):
    (tmp_path / "set").write_text(text)
    with pytest.raises(ValueError, match=message):
        score_pairs(vectors, tmp_path / "set")
    with pytest.raises(ValueError, match="line 1: expected four words"):
        score_analogies(vectors, tmp_path / "set", 40)


def test_the_commands_answer_without_tensorflow(tmp_path):
    rows = {"man": [1, 0, 0], "king": [1, 0, 1], "woman": [0, 1, 0], "reina♛": [0, 1, 1]}
    WordVectors(rows, list(rows.values())).save(tmp_path / "v.bin")
    (tmp_path / "pairs").write_text("man king 9\nking reina♛ 5\nman woman 1\nman x 1", "utf-8")
    (tmp_path / "questions").write_text("man king woman reina♛", "utf-8")
    code = """
        import sys
        from tf_ps.cli.main import commands
        for line in sys.argv[1:]:
            commands.main(["vectors", *line.split()], standalone_mode=False)
        assert "tensorflow" not in sys.modules
    """
    asked = [
        "nearest v.bin king -n 2",
        "similarity v.bin man woman",
        "analogy v.bin man king woman",
    ]
    asked += ["evaluate v.bin --pairs pairs", "evaluate v.bin --analogies questions --json"]
    *lines, last = run_python(code, *asked, cwd=tmp_path).stdout.splitlines()
    assert lines[:4] == ["man\t0.7071", "reina♛\t0.5000", "0.0000", "reina♛\t0.9586"]
    assert lines[4:] == ["Spearman 1.0000 on the 3 of 4 pairs that are known"]
    assert json.loads(last) == {"accuracy": {"value": 1, "used": 1, "total": 1}}
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = run_cli("vectors", "similarity", tmp_path / "v.bin", "king", "reina♛", env=ascii_only)
    assert done.stdout == "0.5000\n"
    done = run_cli("vectors", "nearest", tmp_path / "v.bin", "kings", check=False)
    assert done.stderr == "Error: 'kings' is not among the 4 words. Did you mean 'king'?\n"


@pytest.mark.parametrize("binary", [False, True])
def test_words_that_word2vec_cut_or_that_hold_control_bytes_load(tmp_path, caplog, binary):
    """It keeps a word's first 98 bytes, and ends words at spaces, tabs and line feeds only."""
    words = [("猫" * 32 + last).encode()[:98] for last in "猫犬"]
    words = [b"\x0c", b"</s>", *words, b"a\x01b", b"page\x0bbreak", ("猫" * 32).encode()]
    values = np.arange(14, dtype="<f4").reshape(7, 2) - 3
    rows = [row.tobytes() if binary else b"%f %f " % tuple(row) for row in values]
    lines = [b"%s %s\n" % pair for pair in zip(words, rows, strict=True)]
    (tmp_path / "v").write_bytes(b"7 2\n" + b"".join(lines))
    loaded = WordVectors.load(tmp_path / "v")
    assert loaded.vectors.tolist() == values.tolist() and len(set(loaded.words)) == 7
    assert loaded.words[2] == "猫" * 32 + r"\xe7\x8c" and loaded.words[5] == "page\vbreak"
    assert "2 of its words are cut" in caplog.text
    loaded.save(tmp_path / "again", binary=binary)
    assert WordVectors.load(tmp_path / "again").words == loaded.words
