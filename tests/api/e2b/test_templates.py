import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, wait_for_file

from tests.cli.rig import write


def run(template, command, **how):
    with Sandbox.create(template, **how) as sandbox:
        return sandbox.commands.run(command).stdout


def test_steps_files_and_logs(tmp_path, unique):
    write(tmp_path / "src/a $b.txt", "a\n")
    write(tmp_path / "src/deep/c.py", "c\n")
    logs, value = [], 'two\n"lines" \\ '

    def build(**how):
        template = (
            Template(file_context_path=tmp_path)
            .from_image("test-busybox")
            .set_envs({"V": value, "PATH": "/own:$PATH"})
            .copy("src", "/data", user="root", mode=0o644)
            .copy("src/**/*.py", "py/")
            .copy("src/a $b.txt", "one.txt")
            .run_cmd("whoami >/who; echo said", user="root")
            .run_cmd("whoami >mine; cat /proc/sys/kernel/random/uuid >id")
        )
        return Template.build(template, unique, cpu_count=1, memory_mb=256, **how)

    assert not Template.exists(unique)
    build(on_build_logs=logs.append)
    assert "said" in [each.message for each in logs] and Template.exists(f"{unique}:default")
    with Sandbox.create(unique) as sandbox:
        shown = sandbox.commands.run('cat /who mine one.txt py/deep/c.py; ls /data; echo "$V"; pwd')
        assert shown.stdout == f"root\nuser\na\nc\na $b.txt\ndeep\n{value}\n/home/user\n"
        assert (sandbox.get_info().cpu_count, sandbox.get_info().memory_mb) == (1, 256)
        first = sandbox.files.read("id")
    build(on_build_logs=logs.append)
    assert run(unique, "cat id") == first and "already cached" in str(logs)
    build(skip_cache=True)
    assert run(unique, "cat id") != first
    assert Template.delete(unique) and not Template.exists(unique) and not Template.delete(unique)


def test_tags_and_lists(unique):
    def build(word, name, **how):
        template = Template().from_image("test-busybox").set_envs({"WORD": word})
        return Template.build(template, name, **how)

    old, new = build("old", f"{unique}:v1", tags=["stable"]), build("new", f"{unique}:v2")
    assert not Template.exists(f"{unique}:default")
    with pytest.raises(SandboxException, match="does not exist"):
        Sandbox.create(unique)
    assert Template.assign_tags(f"{unique}:v2", ["stable", "default"]).build_id == new.build_id
    refs = (unique, f"{unique}:stable", f"{old.template_id}:v1", f"{unique}:{old.build_id}")
    assert [run(ref, "echo $WORD") for ref in refs] == ["new\n", "new\n", "old\n", "old\n"]
    Template.remove_tags(unique, "stable")
    assert {each.tag for each in Template.get_tags(unique)} == {"v1", "v2", "default"}
    assert Template.get_info(unique).default_build.build_id == new.build_id
    assert [each.tags for each in Template.list_builds(unique, tags=["v1"]).next_items()] == [
        ["v1"]
    ]
    assert [each.build_count for each in Template.list().next_items() if unique in each.names] == [
        2
    ]
    Template.build(Template().from_template(f"{unique}:v1").run_cmd("echo $WORD >w"), f"{unique}-b")
    assert run(f"{unique}-b", "cat w; whoami") == "old\nuser\n"


def test_a_sandbox_is_ready_when_it_is_given(unique):
    start = "sleep 0.3; echo up >/tmp/up"
    template = Template().from_image("test-busybox").set_start_cmd(start, wait_for_file("/tmp/up"))
    Template.build(template, unique)
    assert run(unique, "cat /tmp/up; sleep 0.2") == "up\n"
    Template.build(
        Template().from_dockerfile('FROM test-busybox\nCMD ["touch", "/tmp/cmd"]'), unique
    )
    assert run(unique, "ls /tmp/cmd") == "/tmp/cmd\n"


def test_a_failure_names_its_step_and_leaves_no_template(server, unique):
    failing = Template().from_image("test-busybox").run_cmd("true").run_cmd("echo why; exit 7")
    never = Template().from_image("test-busybox").set_start_cmd("echo no; exit 8", "false")
    for template, words in ((failing, "exit code 7\n  why"), (never, "exited with code 8: no")):
        with pytest.raises(BuildException, match=words) as caught:
            Template.build(template, unique)
        assert caught.traceback[-1].name.startswith("test_")
    assert not Template.exists(unique)
    assert not server.http.get("/v1/sandboxes?metadata=pinfold/helper=build").json()["items"]
    with pytest.raises(BuildException, match="min_free_disk_mb"):
        Template.build(failing, unique, min_free_disk_mb=100)
