"""Cells on the host root. They share one sandbox, as a kernel takes a second to start."""

import json
import zipfile

import pytest

from pinfold import Sandbox

PNG = b"\x89PNG\r\n\x1a\n"


@pytest.fixture(scope="module")
def box():
    with Sandbox(env={"MPLBACKEND": "Agg"}) as sandbox:
        yield sandbox


def test_charts_come_back_inline_even_where_the_environment_chose_agg(box):
    done = box.run_code("import matplotlib.pyplot as plt; plt.plot([1, 3, 2]); plt.show()")
    assert [result.png[:8] for result in done.results] == [PNG]


def test_a_data_frame_comes_as_text_html_and_a_bounded_table(box):
    code = "import pandas as pd; pd.DataFrame({'a': [1.5, None] * 2000, 'b': 'x'})"
    (result,) = box.run_code(code).results
    assert result.table[:2] == [{"a": 1.5, "b": "x"}, {"a": None, "b": "x"}]
    assert len(result.table) == 1000
    assert result.data["application/vnd.dataresource+json"]["total_rows"] == 4000
    assert "<table" in result.html
    awkward = box.run_code("pd.DataFrame([[1, 2]], columns=['a', 'a'])")
    assert awkward.ok
    assert "<table" in awkward.results[0].html


def test_svg_and_json_keep_their_types_and_updates_replace_a_display(box):
    done = box.run_code(
        "from IPython.display import *\n"
        "print('gone'); clear_output()\n"
        "display(SVG('<svg/>'), JSON({'a': [1]})); display('old', display_id=True).update('new')"
    )
    svg, data, updated = done.results
    assert (svg.svg, data.json, updated.text, done.stdout) == ("<svg/>", {"a": [1]}, "'new'", "")


@pytest.mark.parametrize(
    "value",
    [
        "[float('nan'), float('inf')]",
        "['\\ud800', '\\udc80', '\\0']",
        "{(1, 2): {3}, 'b': b'\\xff', 'o': object()}",
        "[10**2000]",
        "eval('[' * 150 + ']' * 150)",
    ],
)
def test_whatever_is_displayed_arrives_as_strict_json(box, value):
    done = box.run_code(f"display({{'application/json': {value}}}, raw=True)")
    assert (done.error, done.stderr) == (None, "")
    json.dumps(done.results[0].data, allow_nan=False, ensure_ascii=False).encode()


@pytest.mark.parametrize(
    ("code", "limits", "name", "cause"),
    [
        ("input()", {}, "StdinNotImplementedError", "input_unavailable"),
        ("while True: pass", {"timeout": 0.2}, "TimeoutError", "timeout"),
        ("import time; time.sleep(999)", {"timeout": 0.001}, "TimeoutError", "timeout"),
        ("import asyncio; await asyncio.sleep(999)", {"timeout": 0.2}, "TimeoutError", "timeout"),
        ("while True: print('é' * 99)", {"max_output": 9999}, "OutputLimitError", "output_limit"),
        ("while True: display(1)", {"max_output": 9999}, "OutputLimitError", "output_limit"),
    ],
)
def test_a_cell_that_would_never_end_gets_a_named_error_and_keeps_the_variables(
    box, code, limits, name, cause
):
    box.run_code("kept = 7")
    done = box.run_code(code, **limits)
    assert (done.error.name, done.error.cause, done.state_lost) == (name, cause, False)
    assert len(done.stdout) <= 9999
    assert done.outputs or cause != "output_limit"
    assert box.run_code("kept").text == "7"


def test_large_code_and_large_output_pass_whole(box):
    assert (
        box.run_code(f"\ufeffs = '{'a' * 2_000_000}'\r\nprint(s)").stdout == "a" * 2_000_000 + "\n"
    )


def wheel(path, name, version):
    with zipfile.ZipFile(path / f"{name}-{version}-py3-none-any.whl", "w") as file:
        info = f"{name}-{version}.dist-info"
        file.writestr(f"{name}.py", f"VERSION = {version!r}")
        file.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        file.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        file.writestr(f"{info}/RECORD", "")
    return path / f"{name}-{version}-py3-none-any.whl"


def test_pip_installs_and_upgrades_over_a_read_only_environment(box, tmp_path):
    new, upgrade = wheel(tmp_path, "fresh", "1.0"), wheel(tmp_path, "iniconfig", "99.0")
    for path in (new, upgrade):
        box.files.write(path.name, path.read_bytes())
    said = box.run_code(
        f"%pip install --no-index {new.name}\n!pip install --no-index {upgrade.name}"
    )
    done = box.run_code("import fresh, iniconfig; fresh.VERSION, iniconfig.VERSION")
    assert done.text == "('1.0', '99.0')", said.stdout
