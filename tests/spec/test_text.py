"""Every form of a file that a release has read is still read."""

import pytest

from pinfold.build import dockerfile
from pinfold.evals.formats import text as evals
from pinfold.spec.text import decode

SAMPLES = ["id,prompt\na,naïve™ ©\n", "a,\U0001f600\x1b[0m ~~!! Ã©\n", "a,+AGE- ~{b~}\n", "a\n"]
READERS = [
    decode,
    lambda data: dockerfile.decode(data, ""),
    lambda data: evals.decode(data, "", []),
]


@pytest.mark.parametrize("read", READERS, ids=["config", "Dockerfile", "evals"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_reads_the_same_with_any_mark_and_line_ends(read, encoding):
    for sample in SAMPLES:
        for mark in ("", "\ufeff"):
            for end in ("\n", "\r\n", "\r"):
                assert read((mark + sample.replace("\n", end)).encode(encoding)) == sample


def test_a_dockerfile_keeps_the_bytes_of_an_older_encoding():
    data = "# こんにちは\nRUN printf 'a\rb'\n".encode("shift_jis")
    assert dockerfile.decode(data, "").encode("utf-8", "surrogateescape") == data


@pytest.mark.parametrize("sample", ["a\n¿Qué y cuándo?", "a\nGröße, 10 €", "a\n“fine”, £5"])
def test_excels_csv_is_read_with_a_warning(sample):
    warnings = []
    assert evals.decode(sample.encode("cp1252"), "set", warnings) == sample
    assert warnings == ["set:2: not UTF-8, so it was read as Windows-1252"]
