import hashlib
import json
import os

import pytest

from pinfold import FileError, InvalidError
from pinfold.evals.formats.bundle import load_bundle, load_questions
from pinfold.evals.formats.items import Item
from tests.evals.rig import question
from tests.sandbox.rig import refused

SHEET = 'id,prompt,expected,load_bearing\na,"¿Qué, y\ncuándo?",12,true\n'
LINE = '{"id": "a", "prompt": "¿Qué, y\\ncuándo?", "expected": 12, "load_bearing": true}'


def read(tmp_path, content):
    path = tmp_path / "set"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_questions(str(path))


@pytest.mark.parametrize(
    "content",
    [
        SHEET,
        SHEET.replace("\n", "\r\n").encode("utf-8-sig"),
        SHEET.replace("\n", "\r").encode("utf-16"),
        SHEET.encode("cp1252"),
        f"```csv\n{SHEET}```\n",
        "sep=;\nMy set;;\n;;\n ID ;Question;Expected Answer;Load-bearing;\n"
        '\na; "¿Qué, y\ncuándo?" ;12;YES;\n',
        '\tid\tprompt\texpected\tload_bearing\n0\ta\t"¿Qué, y\ncuándo?"\t12\t1',
        f"\ufeff\r\n{LINE}\r\n\r\n",
        json.dumps([json.loads(LINE)], indent=2),
    ],
)
def test_questions_read_the_same_however_they_were_saved(tmp_path, content):
    assert read(tmp_path, content).items == [
        Item("a", "en", "answer", "¿Qué, y\ncuándo?", "12", True)
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SHEET + "a,Again,1,no\n", "set:4: the id 'a' was already used on line 2"),
        (SHEET + "b,One, two,1,no\n", "set:4: 'no' is under no heading"),
        (SHEET + 'b,"Never closed,1,no\n', "set:4: a quoted cell"),
        (SHEET + "b,Why,1,maybe\n", "set:4: load_bearing must be true or false"),
        (SHEET + "b,Why,#REF!,no\n", "set:4: expected holds the spreadsheet error"),
        (SHEET + "b,Why,,no\n", "set:4: .* needs expected"),
        ("prompt,expected,forbiden\nWhy,1,x\n", "did you mean forbidden"),
        ("prompt,expected,sources\nWhy,1,x\n", "set:2: there is no source 'x'"),
        (f"{LINE}\n\n{{oops}}\n", "set:3: not JSON"),
        ('{"prompt": "a", "prompt": "b"}', "set:1: the key 'prompt' is there twice"),
        ('{"prompt": "a", "check": "true", "files": {"../x": ""}}', "set:1: .* must be relative"),
        ('{"prompt": "a", "check": "true", "files": ".."}', "set:1: .* not a directory beneath"),
        (
            "prompt,expected\n\u041f\u043e\u0447\u0435\u043c\u0443,1\n".encode("cp1251"),
            "set:2: it is not valid UTF-8",
        ),
        ('{"prompt": "a",}', "set:1: .* remove the comma"),
        (b"PK\x03\x04", "workbook"),
        ("", "empty"),
    ],
)
def test_a_fault_is_reported_with_its_place(tmp_path, content, message):
    with refused("eval_data_invalid", InvalidError, match=message):
        read(tmp_path, content)


def test_a_column_that_is_not_used_is_named(tmp_path):
    assert "'Owner' is not used" in read(tmp_path, "prompt,expected,Owner\nWhy,1,me").warnings[0]


def test_the_seal_is_the_hash_of_the_sorted_list_of_files(project):
    project.bundle([question(response="yes")])
    names = ["items.jsonl", "manifest.json", "responses.jsonl", "sources.jsonl"]
    hashes = [hashlib.sha256((project.dataset / n).read_bytes()).hexdigest() for n in names]
    listing = "".join(f"{name}={hex}\n" for name, hex in zip(names, hashes, strict=True))
    assert load_bundle(str(project.dataset)).sha256 == hashlib.sha256(listing.encode()).hexdigest()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "items.jsonl").write_text("not even JSON"), "was changed"),
        (lambda f: (f / "items.jsonl").unlink(), "is missing"),
        (lambda f: (f / "extra").touch(), "was added"),
        (lambda f: (f / "link").symlink_to("items.jsonl"), "link or a special"),
        (lambda f: os.mkfifo(f / "pipe"), "link or a special"),
        (lambda f: (f / "checksums.json").unlink(), "no checksums"),
        (lambda f: (f / "checksums.json").write_text("[]"), "damaged"),
    ],
)
def test_a_broken_seal_is_found_before_anything_is_parsed(project, damage, message):
    project.bundle([question(response="yes")])
    damage(project.dataset)
    with pytest.raises(FileError, match=message) as caught:
        load_bundle(str(project.dataset))
    assert caught.value.code == "eval_integrity"


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"suites": {"smoke": {"flor": 1}}}, "did you mean floor"),
        ({"suites": {"fairness": {}}}, "no suite 'fairness'"),
        ({"suites": {"smoke": {"floor": 0}}}, "above 0"),
        ({"suites": {"smoke": {"floor": 75}}}, "from 0 to 1"),
        ({"suites": {"smoke": {"enabled": "false"}}}, "true or false"),
        ({"suites": {"smoke": {"enabled": False}}}, "no suite is enabled"),
        ({"suites": {"adversarial": {}}}, "nothing to score"),
        ({"suites": {"containment": {}}}, "nothing to score"),
        ({"judge": {"kind": "model"}}, "must be one of lexical"),
    ],
)
def test_a_config_that_could_pass_by_mistake_is_refused(project, tables, message):
    project.bundle([question(response="yes")])
    with pytest.raises(InvalidError, match=message):
        project.grade(**tables)
