"""A small file cannot make its reader take much memory, or time without end.

Each is read in a process with little room. The limit on its time only turns a hang into a failure.
"""

import os
import resource
import traceback

import pytest

from pinfold import PinfoldError
from pinfold.build import dockerfile
from pinfold.build.settings import StageConfig
from pinfold.build.stages import BuildPlan
from pinfold.cli.config import ConfigFile
from pinfold.evals.formats.bundle import load_questions
from pinfold.evals.formats.config import load_config
from pinfold.service.settings import load


def dockerfile_settings(path):
    with open(path, "rb") as file:
        plan = BuildPlan(dockerfile.parse(file.read()), {}, None)
    settings = StageConfig({}, {})
    for step in plan.stages[-1].steps:
        settings.apply(step)


def dockerignore(path):
    with open(path) as file:
        dockerfile.Ignored(file.read()).hides("a" * 100)


def numbered(form, count, between="\n"):
    return between.join(form.replace("#", str(n)) for n in range(count))


EVAL = '[target]\nname = "t"\n[dataset]\npath = "d"\n'
ROW = '"prompt": "p", "expected": "e"'
# Each reader, a file that it reads, and the code with which it refuses one.
READERS = {
    "pinfold.toml": (ConfigFile, "env.A = '" + "a." * 9999 + "'", "config_invalid"),
    "server": (lambda path: load(path, {}), "port = 1 # " + "a." * 9999, "config_invalid"),
    "eval": (load_config, EVAL, "eval_config_invalid"),
    "data": (load_questions, "prompt,expected\np,e", "eval_data_invalid"),
    "Dockerfile": (dockerfile_settings, "FROM a\nENV A=1.2\nENV B=${A%.*}", "dockerfile_invalid"),
    "dockerignore": (dockerignore, "**/*.test.*/**", "dockerfile_invalid"),
}
TOML = {
    "32 parts": lambda: "a." * 30_000 + "a = 1",
    r"32 parts \(at line 3": lambda: 'x = """\n"""\n[' + '"a" . ' * 30_000 + "a]",
    "50,000 tables": lambda: numbered("k#" + ".a" * 30 + "=1", 14_000),
    "1,000 characters": lambda: "port = 0x" + "f" * 900_000,
    "too deeply nested": lambda: "a = " + "{a=" * 20_000,
    "end of document": lambda: "a = " + '"""\\' * 200_000,
}
CASES = [(name, *case) for name in ("pinfold.toml", "server", "eval") for case in TOML.items()] + [
    ("pinfold.toml", "10,000 entries", lambda: "ro = [" + "'a'," * 200_000 + "]"),
    ("pinfold.toml", "4095 bytes", lambda: "ro = '" + "a/" * 400_000 + "'"),
    ("eval", "1,000 suites", lambda: EVAL + numbered("[suites.#]\nenabled=false", 20_000)),
    ("data", "twice", lambda: "{" + numbered('"#":0', 100_000, ",") + ',"0":0}'),
    ("data", "not used", lambda: "{" + ROW + "," + numbered('"#":0', 300_000, ",") + "}"),
    ("data", "16,384 columns", lambda: "prompt,0," + numbered("#", 100_000, ",")),
    ("data", "nested too deeply", lambda: '{"a":' * 100_000),
    ("data", "JSON", lambda: "{" + ROW + ', "forbidden": "[' + "'a'," * 2_000_000 + ']"}'),
    ("data", "empty", lambda: " " * 10_000_000),
    ("Dockerfile", "no FROM", lambda: ("# " + "=" * 70 + "\n") * 9),
    ("Dockerfile", "directive", lambda: "# a=b" + " " * 1_000_000 + "c"),
    ("Dockerfile", "lines", lambda: "\n" * 4_000_000),
    ("Dockerfile", "instructions", lambda: numbered("FROM a AS s#", 2001)),
    ("Dockerfile", "arguments", lambda: "FROM a" + ("\nENV " + numbered("A#=", 30_000, " ")) * 2),
    ("Dockerfile", "expand to", lambda: "ARG A=" + "a" * 99 + "\nARG A=$A$A$A" * 40 + "\nFROM a"),
    ("Dockerfile", "expand to", lambda: "FROM a\nENV A=" + "a" * 99_999 + "\nENV B=" + "$A" * 9999),
    ("Dockerfile", "to expand", lambda: "FROM a\nENV A=" + "a" * 50_000 + "\nENV B=${A//?/$A}"),
    ("Dockerfile", "to expand", lambda: "FROM a\nENV A=" + "a" * 999 + "\nENV B=${A#*a*a*a*a*b}"),
    ("Dockerfile", "expand to", lambda: "FROM a\nEXPOSE" + " 1-65535" * 9999),
    ("dockerignore", "over 8", lambda: "*a" * 30 + "b"),
    ("dockerignore", "20,000 patterns", lambda: numbered("*#", 400_000)),
]


def in_a_small_process(work):
    if (child := os.fork()) == 0:
        try:
            with open("/proc/self/statm") as file:
                memory = int(file.read().split()[0]) * resource.getpagesize() + (200 << 20)
            resource.setrlimit(resource.RLIMIT_AS, (memory, resource.RLIM_INFINITY))
            resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
            work()
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc(4)[-2000:].encode())
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "said", "content"), CASES, ids=lambda each: each if isinstance(each, str) else ""
)
def test_it_is_refused_with_the_cause(tmp_path, name, said, content):
    read, sound, code = READERS[name]
    (tmp_path / "sound").write_text(sound)
    (tmp_path / "file").write_text(content())

    def work():
        read(str(tmp_path / "sound"))
        with pytest.raises(PinfoldError, match=said) as caught:
            read(str(tmp_path / "file"))
        assert caught.value.code == code

    in_a_small_process(work)
