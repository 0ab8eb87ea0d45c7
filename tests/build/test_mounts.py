"""RUN --mount, ADD from the network, COPY's rarer flags, and ONBUILD."""

import hashlib
import io
import os
import socket
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pinfold import ImageError
from pinfold.backends.local.origin import image_store
from pinfold.build import modes, mounts
from pinfold.host.state import state_dir
from tests.build.test_builder import output
from tests.cli.rig import write


def test_a_cache_lasts_from_build_to_build_and_is_in_no_layer(make):
    text = """
        FROM BASE
        USER 7
        RUN --mount=type=cache,id=c,target=/var/cache/deep/c,uid=7,sharing=locked \\
            --mount=type=tmpfs,dst=/scratch,size=1m \\
            echo x >>/var/cache/deep/c/f; wc -l </var/cache/deep/c/f; touch /scratch/f
    """
    make(text, cache=False)
    assert make.said == ["1"]
    image = make(text, cache=False)
    assert make.said == ["2"]
    assert output(image, "ls -d /var/cache/deep /scratch 2>/dev/null; echo end") == ["end"]
    mounts.clear_caches()
    make(text, cache=False)
    assert make.said == ["1"]


def test_a_bind_is_in_the_cache_key_and_what_is_written_to_it_is_lost(make):
    text = """
        FROM BASE AS first
        RUN echo staged >/staged
        FROM BASE
        WORKDIR /app
        RUN --mount=type=bind,source=lock,target=lock --mount=from=first,src=/staged,dst=/s \\
            cat lock /s >kept; ! echo >lock 2>/dev/null
        RUN --mount=target=/all,rw --mount=type=cache,target=/all/cache \\
            rm /all/lock; ls /all >listed
    """
    files = {"lock": "one\n", "ignored": "", ".dockerignore": "ignored\nDockerfile"}
    first = make(text, files)
    assert output(first, "cat kept listed; ls") == ["one", "staged", "cache", "kept", "listed"]
    assert make(text, files).id == first.id and (make.context / "lock").exists()
    assert output(make(text, {"lock": "two\n"}), "head -1 kept") == ["two"]


def test_a_secret_reaches_the_step_but_no_layer_or_cache_key(make):
    text = """
        FROM BASE
        RUN --mount=type=secret,id=a --mount=type=secret,id=a,env=A --mount=type=secret,id=absent \\
            --mount=type=secret,id=a,target=/root/.rc,mode=0440 \\
            stat -c %a /run/secrets/* /root/.rc; (cat /run/secrets/a /root/.rc; echo $A) | wc -c
    """
    image = make(text, secrets={"a": b"canary-value"})
    assert make.said == ["400", "440", "37"]
    assert make(text, secrets={"a": b"another"}).id == image.id
    assert output(image, "grep -rl canary-value /run /root /tmp; ls /root/.rc 2>&-; echo $A") == [
        ""
    ]
    image_store(state_dir()).export(image.id, saved := io.BytesIO())
    assert b"canary-value" not in saved.getvalue()
    with pytest.raises(ImageError, match="needs --build-secret b"):
        make("FROM BASE\nRUN --mount=type=secret,id=b,required true")


def test_the_command_line_offers_secrets_and_an_agent(user, debian, tmp_path_factory):
    ask = "import os, socket; s = socket.socket(1); s.connect(os.environ['SSH_AUTH_SOCK'])"
    ask += "; print(s.recv(9))"
    flags = "--mount=type=ssh --mount=type=secret,id=f --mount=type=secret,id=V"
    write(
        user.project / "Dockerfile",
        f'FROM {debian}\nRUN {flags} (cat /run/secrets/*; python3 -c "{ask}") >/said',
    )
    write(user.tmp / "f", "file ")
    with socket.create_server(
        path := f"{tmp_path_factory.mktemp('a')}/s", family=socket.AF_UNIX
    ) as agent:
        threading.Thread(target=_greet, args=[agent], daemon=True).start()
        offers = [
            "--build-secret",
            f"id=f,src={user.tmp}/f",
            "--build-secret",
            "id=V",
            "--ssh",
            "default",
        ]
        user.pinfold(
            "image",
            "build",
            "-t",
            "offered",
            *offers,
            ".",
            env={"V": "variable ", "SSH_AUTH_SOCK": path},
        )
    user.pinfold("image", "tag", "offered", "offered:2")
    assert user.run("cat /said", "--image", "offered:2").stdout == "variable file b'agent'\n"


def _greet(server):
    with server.accept()[0] as sock:
        sock.sendall(b"agent")


@pytest.fixture
def site(tmp_path):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    folder = write(tmp_path / "site/a [1].txt", "fetched\n").parent
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield folder, f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_add_fetches_a_url_only_if_the_builds_network_allows(make, site):
    url, allowed = f"http://{site[1]}/a%20%5B1%5D.txt", {"sandbox": {"allow": [site[1]]}}
    digest = hashlib.sha256(b"fetched\n").hexdigest()
    text = f"FROM BASE\nADD --checksum=sha256:{digest} {url} /f\nADD {url} Dockerfile /d/"
    said = output(make(text, **allowed), "cat /f; stat -c '%a %u' /f; ls /d")
    assert said == ["fetched", "600 0", "Dockerfile", "a [1].txt"]
    with pytest.raises(ImageError, match=f"its checksum is sha256:{digest}"):
        make(text.replace(digest, "0" * 64), **allowed)
    with pytest.raises(ImageError, match="line 2"):
        make(text, sandbox={"allow": ["other.test"]})
    with pytest.raises(ImageError, match="protocol"):
        make("FROM BASE\nADD file:///etc/passwd /")


def test_add_clones_a_repository(make, site, user):
    commit = user.host(f"""
        git init -q; mkdir sub; echo old >sub/f; git add .; git commit -qm one; git tag v1
        git rev-parse HEAD; echo new >sub/f; git commit -qam two
        git clone -q --bare . {site[0]}/r.git; git -C {site[0]}/r.git update-server-info""").strip()
    url, allowed = f"http://{site[1]}/r.git", {"sandbox": {"allow": [site[1]]}}
    text = f"FROM BASE\nADD --checksum={commit[:9]} {url}#v1:sub /old\nADD {url} /new\n"
    image = make(f"{text}ADD --keep-git-dir {url}#main /whole", **allowed)
    script = "cat /old/f /new/sub/f; ls -A /new; ls -A /whole"
    assert output(image, script) == ["old", "new", "sub", ".git", "sub"]
    with pytest.raises(ImageError, match="its commit is"):
        make(f"FROM BASE\nADD --checksum={commit} {url} /", **allowed)


def test_copy_keeps_parents_and_leaves_out_what_is_excluded(make):
    text = """
        FROM BASE
        COPY --parents a/*/p.json ./a/./y/deep /one/
        COPY --parents **/*.md /two/
        COPY --exclude=*.md --exclude=y/deep --chmod=u=rwX,go= a top.md /three/
    """
    image = make(
        text, dict.fromkeys(["a/x/p.json", "a/y/p.json", "a/y/deep/n.md", "a/r.md", "top.md"], "")
    )
    assert output(image, "find /one /two /three -type f | sort") == [
        *("/one/a/x/p.json", "/one/a/y/p.json", "/one/y/deep/n.md", "/three/x/p.json"),
        *("/three/y/p.json", "/two/a/r.md", "/two/a/y/deep/n.md", "/two/top.md"),
    ]
    assert output(image, "stat -c %a /three/x /three/x/p.json") == ["700", "600"]


@pytest.mark.parametrize("text", ["+x", "a-w,u+s", "u=rwX,g=u,o=", "go-r+x", "=r", "o+t", "a+X"])
def test_a_symbolic_mode_means_what_it_does_to_chmod(text, tmp_path):
    for mode in (0o644, 0o751):
        path = write(tmp_path / str(mode), "", mode)
        subprocess.run(["chmod", text, path], check=True, umask=0)
        assert modes.changed(text, mode, False) == os.stat(path).st_mode & 0o7777


def test_triggers_run_in_the_next_stage_and_no_later(make):
    text = """
        FROM BASE AS unplanned
        RUN echo staged >/s
        FROM BASE AS base
        ONBUILD COPY --from=unplanned /s /log
        onbuild RUN echo ran >>/log
        EXPOSE 8080:80
        FROM base AS child
        FROM child
    """
    assert len(make(text, target="base").config.raw["config"]["OnBuild"]) == 2
    image = make(text)
    assert output(image, "cat /log") == ["staged", "ran"]
    assert image.config.raw["config"]["ExposedPorts"] == {"80/tcp": {}}
