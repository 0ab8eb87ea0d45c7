import io
import os
import tarfile
import textwrap

import pytest

from pinfold import PinfoldError, PinfoldWarning, Sandbox
from pinfold.backends.local.origin import image_store
from pinfold.build.builder import build
from pinfold.host.keeper_client import ids
from pinfold.host.state import state_dir
from pinfold.spec.images import BuildRequest
from tests.sandbox.rig import refused
from tests.support import need


def output(image, command=None):
    with Sandbox(image=image.id) as box:
        result = box.run(command)
    assert result.ok, result
    return result.stdout.split("\n")[:-1]


def archive(*names):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as tar:
        for name in names:
            tar.addfile(tarfile.TarInfo(name))
    return data.getvalue()


def test_settings_reach_the_config_and_the_commands(make):
    text = """
        ARG FROM=BASE OUTER=outer
        FROM $FROM AS first
        CMD ["dropped"]
        FROM first
        ARG OUTER GIVEN=default
        ENV A="a b" C=${GIVEN}
        ENV A=new OLD=$A
        WORKDIR /srv
        WORKDIR app
        SHELL ["env", "VIA=shell", "sh", "-c"]
        RUN echo $OUTER $C $OLD $VIA $PWD [$FROM] >said && rm /bin/vi && mkdir /workspace
        LABEL "the key"=$OUTER
        EXPOSE 80 53-54/UDP
        VOLUME ["/data"]
        STOPSIGNAL SIGINT
        HEALTHCHECK --start-period=1m30s --retries=2 CMD true
        ENTRYPOINT ["sh", "-c", "cat said; echo [$GIVEN] $A; test ! -e /bin/vi"]
    """
    image = make(text, arguments={"GIVEN": "given"}, names=["built:1"])
    assert output(image) == ["outer given a b shell /srv/app []", "[] new"]
    assert image_store(state_dir()).get("built:1").id == image.id
    run = image.config.raw["config"]
    assert "Cmd" not in run
    assert (run["Labels"], run["Volumes"]) == ({"the key": "outer"}, {"/data": {}})
    assert (sorted(run["ExposedPorts"]), run["StopSignal"]) == (
        ["53/udp", "54/udp", "80/tcp"],
        "SIGINT",
    )
    check = {"Test": ["CMD-SHELL", "true"], "StartPeriod": 90 * 10**9, "Retries": 2}
    assert run["Healthcheck"] == check


def test_only_steps_from_a_change_onwards_run_again(make):
    text = "FROM BASE\nARG N\nRUN echo ran 1\nCOPY a /\nRUN echo ran 2\nCMD x"

    def ran(**request):
        return make(text, **request).id, [line[-1] for line in make.said if line[:3] == "ran"]

    first, steps = ran(files={"a": "1"})
    assert steps == ["1", "2"]
    os.utime(make.context / "a", (1, 1))
    assert ran(files={"unused": ""}) == (first, [])
    assert ran(files={"a": "2"})[1] == ["2"]
    assert ran(arguments={"N": "1"})[1] == ["1", "2"]
    assert ran(cache=False)[1] == ["1", "2"]
    with pytest.warns(PinfoldWarning, match="no ARG TYPO"):
        assert ran(arguments={"TYPO": "1"})[1] == []


def test_stages_copy_from_each_other_and_unneeded_ones_do_not_run(make):
    text = """
        FROM BASE AS Tools
        RUN echo made >/made
        FROM BASE AS broken
        RUN false
        FROM scratch
        COPY --from=BASE /usr/bin/ /bin/
        COPY --from=tools /made /one
        COPY --from=0 /ma* /two/
    """
    assert output(make(text), "cat /one /two/made; test ! -e /home") == ["made", "made"]
    assert output(make(text, target="tools"), "cat /made") == ["made"]


def test_heredocs_are_scripts_input_and_files_even_when_saved_on_windows(make):
    text = textwrap.dedent(r"""
        FROM BASE
        ENV V=v
        RUN <<END
        echo one >/out
        END
        RUN <<END
        #!/bin/awk -f
        BEGIN { print "two" >>"/out" }
        END
        RUN cat <<END >>/out
        three $V
        END
        COPY <<A <<"B" /d/
        "$V" \$V \n
        A
        $V
        B
    """)
    image = make("\ufeff" + text.replace("\n", "\r\n"))
    assert output(image, "cat /out /d/A /d/B") == ["one", "two", "three v", r'"v" $V \n', "$V"]


def test_copy_and_add_place_files_as_docker_does(make):
    text = """
        FROM BASE
        COPY src /o/tree
        COPY *.txt /o/glob/
        COPY --chmod=750 a.txt /o/renamed
        COPY a.txt /usr/bin
        COPY overlay/ /
        ADD pack.tgz /o/added
        COPY pack.tgz /o/
    """
    files = dict.fromkeys(["a.txt", "b.txt", "src/x", "src/y.log", "src/d/keep", "src/d/no"], "")
    files |= {"overlay/usr/bin/tool": "", "pack.tgz": archive("./in/tar")}
    files[".dockerignore"] = "\ufeff# why\r\nb.txt\r\n**/*.log\r\nsrc/d\r\n!src/d/keep\r\n"
    command = "cd /o; find * -type f | sort; stat -c %a:%u renamed; ls /bin/a.txt /bin/tool"
    assert output(make(text, files), command) == [
        *["added/in/tar", "glob/a.txt", "pack.tgz", "renamed", "tree/d/keep", "tree/x"],
        *["750:0", "/bin/a.txt", "/bin/tool"],
    ]


def test_owners_follow_chown_and_user(make):
    need(ids().count > 1, "there are no subordinate ids")
    text = """
        FROM BASE
        COPY --chown=app a /new/a
        COPY --chown=7 a /tmp/
        USER app
        WORKDIR /work
        RUN touch mine
    """
    seen = output(make(text, {"a": ""}), "id -u; stat -c %u:%g /new /new/a . mine /tmp/a /tmp")
    assert seen == ["1000", *["1000:1000"] * 4, "7:7", "0:0"]


def test_no_link_leads_out_of_the_context_or_the_image(make, tmp_path):
    (tmp_path / "canary").write_text("secret")
    (make.context / "absolute").symlink_to(tmp_path / "canary")
    (make.context / "up").symlink_to("..")
    (make.context / "inner").symlink_to("/hidden")
    files = {"hidden": "", ".dockerignore": "hidden", "bad.tgz": archive("../../x")}
    for source in ("absolute", "up/canary", "../canary", "inner", "hidden", "bad.tgz"):
        with pytest.raises(PinfoldError, match="line 2") as caught:
            make(f"FROM BASE\nADD {source} /x", files)
        assert caught.value.code == "build_copy"
    image = make(f"FROM BASE\nCOPY . /c\nRUN ln -s {tmp_path} /out\nCOPY Dockerfile /out/canary")
    assert output(image, "readlink /c/up; head -c4 /out/canary; echo") == ["..", "FROM"]
    assert (tmp_path / "canary").read_text() == "secret"
    (make.context / "Dockerfile").unlink()
    (make.context / "Dockerfile").symlink_to(tmp_path / "canary")
    with refused("invalid_argument", PinfoldError, match="link out"):
        build(BuildRequest(str(make.context), sandbox={}))


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("ONBUILD FROM a", "invalid"),
        ("RUN --mount=type=volume,target=/c true", "unsupported"),
        ("RUN --mount=type=cache,target=/c,from=a true", "unsupported"),
        ("RUN --mount=type=cache true", "invalid"),
        ("RUN --network=host true", "unsupported"),
        ("ADD --parents a /", "unsupported"),
        ("FROM --platform=linux/mips BASE", "unsupported"),
        ("FETCH a", "invalid"),
        ("COPY a", "invalid"),
        ("COPY --from=0 a /", "invalid"),
        ("SHELL bash", "invalid"),
        ('ENV A="open', "invalid"),
        ("RUN <<END", "invalid"),
    ],
)
def test_what_is_lacking_or_wrong_is_refused_with_its_line_before_anything_runs(make, line, code):
    with pytest.raises(PinfoldError, match="Dockerfile line 4: ") as caught:
        make(f"FROM BASE\nRUN true\n\n{line}\n")
    assert (caught.value.code, make.said) == (f"dockerfile_{code}", [])
