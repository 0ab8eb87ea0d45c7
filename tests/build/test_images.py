"""The library's images, on this machine. tests/remote has a server's."""

import asyncio
import io
import subprocess
import sys
import threading

import pytest

from pinfold import AsyncImages, ImageError, Images, InvalidError, Sandbox


@pytest.fixture
def context(tmp_path, busybox):
    def write(steps):
        (tmp_path / "Dockerfile").write_text(f"FROM {busybox}\n{steps}\n")
        return tmp_path

    return write


def test_an_image_is_built_named_saved_removed_and_loaded(context):
    images, events = Images(), []
    folder = context("ARG WORD\nRUN echo $WORD | tee /word")
    asked = {"args": {"WORD": "hello"}, "labels": {"a": "b"}, "network": "deny"}
    built = images.build(folder, tags="lib:1", progress=events.append, **asked)
    assert (built.names, built.config["config"]["Labels"]) == (("lib:1",), {"a": "b"})
    assert [(e.kind, e.text, e.done, e.total) for e in events[-2:]] == [
        ("step", "RUN echo $WORD | tee /word", 3, 3),
        ("output", "hello", 3, 3),
    ]
    assert images.build(folder, progress=events.append, **asked).id == built.id
    assert events[-1].kind == "cached"
    images.tag("lib:1", "lib:2")
    assert images.get("lib:2") in images.list()
    images.save("lib:2", saved := io.BytesIO())
    assert images.remove(built.id) == ["lib:1", "lib:2", built.id]
    with pytest.raises(ImageError) as caught:
        images.get("lib:2")
    assert caught.value.code == "image_not_found"
    (loaded,) = images.load(io.BytesIO(saved.getvalue()))
    assert (loaded.id, loaded.names) == (built.id, ("lib:2",))
    with Sandbox(image="lib:2") as box:
        assert box.run("cat /word").stdout == "hello\n"


def test_processes_that_want_one_build_run_each_step_once(context, tmp_path):
    folder = context(f"RUN echo ran {tmp_path}; sleep 0.3\nRUN echo ran\nCMD x")
    program = f"""if True:
        import pinfold
        say = lambda event: event.kind == "output" and print(event.text.split()[0])
        print(pinfold.Images().build({str(folder)!r}, network="deny", progress=say).id)"""
    command = [sys.executable, "-c", program]
    builds = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    words = [word for each in builds for word in each.communicate()[0].split()]
    assert [each.returncode for each in builds] == [0, 0, 0]
    assert (words.count("ran"), len(set(words))) == (2, 2)


def test_a_cancelled_build_ends_its_command_and_lets_the_next_one_run(context, tmp_path):
    folder = context(f"RUN echo {tmp_path}; sleep 600")

    async def cancel_once_it_runs():
        running = threading.Event()
        heard = {"progress": lambda event: event.kind == "output" and running.set()}
        task = asyncio.create_task(AsyncImages().build(folder, network="deny", **heard))
        assert await asyncio.to_thread(running.wait, 60)
        task.cancel()
        await asyncio.wait([task])

    for _ in range(2):  # The second gets its turn only when the first has stopped.
        asyncio.run(cancel_once_it_runs())


@pytest.mark.parametrize(
    "wrong",
    [{"tags": "Not A Name"}, {"labels": ["a"]}, {"logins": {"r": "x"}}, {"progress": 1}],
    ids=str,
)
def test_a_wrong_argument_is_refused_before_anything_runs(context, wrong):
    with pytest.raises(InvalidError):
        Images().build(context("RUN false"), **wrong)
