"""What language models write, and what is refused."""

import subprocess
import sys

import pytest

HEAD = "--- a/poem\n+++ b/poem\n"
BODY = " red\n-green\n+lime\n \n blue\n"
GOOD = HEAD + "@@ -1,4 +1,4 @@\n" + BODY
POEM = b"red\ngreen\n\nblue\ngrey\n"
OTHER = "--- /dev/null\n+++ b/new\n@@ -0,0 +1 @@\n+x\n"

SPELLINGS = {
    "fence and prose": f"Here:\n- one\n\n```diff\n{GOOD}```\n\nI did:\n- a thing\n---\n",
    "prose with no fence": f"Try this.\n{GOOD}\nThat does:\n- a thing\n",
    "shifted": HEAD + "@@ -40,4 +40,4 @@\n" + BODY,
    "counts too low": HEAD + "@@ -1,1 +1,1 @@\n" + BODY,
    "counts too high": HEAD + "@@ -1,9 +1,12 @@\n" + BODY + "\n\n",
    "no numbers": HEAD + "@@\n" + BODY,
    "dots": HEAD + "@@ ... @@\n" + BODY,
    "blank context stripped": GOOD.replace("\n \n", "\n\n"),
    "no final newline": GOOD[:-1],
    "bom": "\ufeff" + GOOD,
    "utf-16": GOOD.encode("utf-16"),
    "crlf": GOOD.replace("\n", "\r\n"),
    "cr": GOOD.replace("\n", "\r"),
    "indented": "".join("    " + line for line in GOOD.splitlines(keepends=True)),
    "no prefix": GOOD.replace("a/", "").replace("b/", ""),
    "one prefix twice": GOOD.replace("b/", "a/"),
    "git line only": "diff --git a/poem b/poem\n@@ -1,4 +1,4 @@\n" + BODY,
    "backup name": "--- poem.orig  2024-05-01 10:00:00 +0200\n+++ poem\n@@ -1,4 +1,4 @@\n" + BODY,
    "envelope": f"*** Begin Patch\n*** Update File: poem\n@@\n{BODY}*** End Patch",
    "heredoc": f"apply_patch <<'X'\n*** Begin Patch\n*** Update File: poem\n{BODY}*** End Patch\nX",
}


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_one_result_in_the_files_own_endings(work, spelling, ending):
    work.put({"poem": b"\xef\xbb\xbf" + POEM.replace(b"\n", ending)})
    assert work.patch(SPELLINGS[spelling]) == [("poem", "changed")]
    expected = POEM.replace(b"green", b"lime").replace(b"\n", ending)
    assert work.content() == {"poem": b"\xef\xbb\xbf" + expected}


@pytest.mark.parametrize(
    ("old", "hunks", "new"),
    [
        ("a\nb", "@@\n a\n b\n+c\n", "a\nb\nc"),
        ("a\r\nb", "@@\n b\n+c\n", "a\r\nb\r\nc"),
        ("a\r\n", "@@ -1,0 +2 @@\n+b\n", "a\r\nb\r\n"),
        ("a\nb\nc\n", "@@\n-c\n+C\n@@\n-a\n+A\n", "A\nb\nC\n"),
        ("a\nb\nc\n", "@@\n-a\n+A\n b\n@@\n b\n-c\n+C\n", "A\nb\nC\n"),
        ("x\nmark\nx\n", "@@\n-mark\n+MARK\n@@\n-x\n+y\n", "x\nMARK\ny\n"),
        ("f:\n x\ng:\n x\nh:\n x\n", "@@ g:\n- x\n+ y\n", "f:\n x\ng:\n y\nh:\n x\n"),
        ("A\n f\n x\nB\n f\n x\n", "@@ B\n@@ f\n- x\n+ y\n", "A\n f\n x\nB\n f\n y\n"),
        ("x\n" + "-\n" * 9 + "x\n", "@@ -10 +10 @@\n-x\n+y\n", "x\n" + "-\n" * 9 + "y\n"),
        ("-- one\nz\n", "@@ -1 +1 @@\n--- one\n+++ two\n@@ -2 +2 @@\n-z\n+Z\n", "++ two\nZ\n"),
    ],
)
def test_hunks_find_their_place(work, old, hunks, new):
    work.put({"poem": old.encode()})
    work.patch(HEAD + hunks)
    assert work.content() == {"poem": new.encode()}


def test_counts_that_overshoot_do_not_swallow_the_next_files_header(work):
    work.put({"poem": POEM})
    result = work.patch(HEAD + "@@ -1,5 +1,5 @@\n" + BODY + OTHER)
    assert result == [("poem", "changed"), ("new", "added")]


def test_an_envelope_adds_deletes_moves_and_appends(work):
    work.put({"gone": b"anything\n", "old": b"x\ny\nx\n", "log": b"1\n"})
    result = work.patch(
        "*** Begin Patch\n*** Add File: d/new\n+a\n\n+b\n*** Delete File: gone\n"
        "*** Update File: old\n*** Move to: d/moved\n@@\n-x\n+z\n*** End of File\n"
        "*** Update File: log\n@@\n+2\n*** End Patch\n"
    )
    assert work.content() == {"d/new": b"a\n\nb\n", "d/moved": b"x\ny\nz\n", "log": b"1\n2\n"}
    assert result[1:4] == [("gone", "removed"), ("old", "removed"), ("d/moved", "added")]


@pytest.mark.parametrize(
    ("diff", "words"),
    [
        ("", "found no diff"),
        (HEAD, 'no "@@" hunk'),
        (HEAD + "@@\n red\n", "changes nothing"),
        (HEAD + "@@\n-red\n+red\n", "changes nothing"),
        ("@@ -1 +1 @@\n-red\n+x\n", "this hunk has no"),
        (HEAD + "@@\n-red\n+x\ngreen\n+lost\n", "'+lost' looks like a change"),
        (GOOD + "\nAlso:\n```\n-grey\n+white\n```\n", "looks like a change"),
        (GOOD + "rename from poem\nrename to verse\n", "looks like a change"),
        ("--- /dev/null\n+++ b/n\n@@ -0,0 +1,2 @@\n+a\nb\n", "line 5 of the diff: 'b' is inside"),
        ("--- /dev/null\n+++ b/n\n@@\n+a\n b\n", "must all start"),
        ("*** Begin Patch\n*** Add File: n\n+a\n", "cut short"),
        (GOOD + "*** a\n--- b\n***************\n*** 1 ****\n! x\n", "context diff"),
        (GOOD + "diff a b\n1c1\n< x\n---\n> y\n", "normal-format"),
        (GOOD + "diff --cc poem\n", "combined diff"),
        (GOOD + "Only in b: extra\n", "diff -ruN"),
        (GOOD + "Binary files a/x and b/x differ\n", "--binary"),
        (GOOD + "Submodule lib 1234567..89abcde:\n", "submodule"),
        ("diff --git a/lib b/lib\nindex 1234567..89abcde 160000\n", "submodule"),
        ("diff --git a/x b/x\n" + GOOD, "name both"),
        ('--- "a/\\9"\n+++ b/x\n', "quoted name"),
        ('--- /dev/null\n+++ "b/a\\000b"\n', "NUL"),
        (
            "diff --git a/n b/n\nnew file mode 100644\nGIT binary patch\nliteral 1\nA00000\n",
            "corrupt",
        ),
    ],
)
def test_what_cannot_be_applied_whole_is_refused_by_name(work, diff, words):
    work.put({"poem": POEM})
    refusal = work.refusal(diff)
    assert refusal.startswith("patch_invalid")
    assert words in refusal


@pytest.mark.parametrize(
    ("hunks", "words"),
    [
        ("@@\n-x\n+y\n", "ambiguous: it fits at lines 1, 5"),
        ("@@ -3 +3 @@\n-x\n+y\n", "ambiguous"),
        ("@@ -4,7 +4,7 @@\n-x\n+y\n", "ambiguous"),
        ("@@\n+y\n", "no context"),
        ("@@ -9,0 +10 @@\n+y\n", "after line 9 of 5"),
        ("@@\n-a\n+A\n@@\n-a\n+B\n", "hunks 1 and 2 both change line 2"),
        ("@@\n a\n-old\n+b\n c\n", "applied already"),
        ("@@\n c\n x\n-more\n", "the file ends after line 5"),
        (
            "@@\n-a\n+A\n@@ -90,2 +90,2 @@\n b\n-see\n+C\n",
            "poem: hunk 2 (line 6 of the diff) does not fit: it expects 'see', but line 4 is 'c'",
        ),
    ],
)
def test_a_misfit_says_where_and_why(work, hunks, words):
    work.put({"poem": b"x\na\nb\nc\nx\n"})
    refusal = work.refusal(HEAD + hunks)
    assert refusal.startswith("patch_conflict")
    assert words in refusal


def test_many_unnumbered_hunks_in_a_long_file_are_found(work):
    work.put({"poem": b"".join(b"same\n%d\n" % n for n in range(30_000))})
    work.patch(HEAD + "".join(f"@@\n same\n-{n}\n+!\n" for n in range(30_000)))
    assert work.content() == {"poem": b"same\n!\n" * 30_000}


def test_a_search_that_would_be_quadratic_is_given_up(work):
    work.put({"poem": b"a\nb\n" * 50_000})
    assert "repetitive" in work.refusal(HEAD + "@@\n" + " a\n b\n" * 5000 + "-b\n")


def test_it_imports_only_what_a_staged_python_has():
    script = (
        f"import sys; sys.path = {sys.path!r}; import pinfold.execd.root; had = set(sys.modules);"
        "import pinfold.execd.patch; print(*set(sys.modules) - had)"
    )
    loaded = subprocess.check_output([sys.executable, "-S", "-c", script], text=True).split()
    assert {name for name in loaded if not name.startswith("pinfold.")} == {"zlib"}
