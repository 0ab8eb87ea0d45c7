"""The steps of an E2B template, as a Dockerfile that has been parsed.

A step's `line` is E2B's number for it, by which the SDKs find the caller's line of code.
"""

from __future__ import annotations

import glob
import posixpath
import re
from typing import Annotated, Literal

from pydantic import Field

from pinfold.api.e2b.wire import Model, lacking
from pinfold.api.parsing import Filled, Items, Text, at_most
from pinfold.build.dockerfile import MAX_INSTRUCTIONS, Dockerfile, Stage, Step
from pinfold.build.expansion import Expander
from pinfold.images import reference
from pinfold.service.resources.builds import Recipe, in_login_shell
from pinfold.spec.checks import check_text
from pinfold.spec.errors import InvalidError
from pinfold.spec.images import BuildRequest

HASH = r"^[0-9a-f]{32,128}$"
_ARITY = {"RUN": (1, 2), "COPY": (2, 3, 4), "WORKDIR": (1,), "USER": (1,)}
# E2B gives every image these, and templates count on them.
_PROVISION = """
for each in sudo:sudo curl:curl git:git ss:iproute2 pgrep:procps; do
  command -v "${each%:*}" >/dev/null || missing="$missing ${each#*:}"
done
if [ "$missing" ] && command -v apt-get >/dev/null; then
  apt-get -qq -o Acquire::Retries=0 update && DEBIAN_FRONTEND=noninteractive \
    apt-get -qqy --no-install-recommends install ca-certificates $missing ||
    echo "going on without$missing"
  rm -rf /var/lib/apt/lists/*
fi
mkdir -p /home/user /etc/sudoers.d
grep -qs '^user:' /etc/passwd || {
  id=1000; while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
  [ -x /bin/bash ] && shell=/bin/bash || shell=/bin/sh
  echo "user:x:$id:$id::/home/user:$shell" >>/etc/passwd; echo "user:x:$id:" >>/etc/group
  [ ! -e /etc/shadow ] || echo 'user:*:20000::::::' >>/etc/shadow
  chown "$id:$id" /home/user
}
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user; chmod 440 /etc/sudoers.d/user
"""


class TemplateStep(Model):
    type: Literal["RUN", "COPY", "ENV", "WORKDIR", "USER"]
    args: Items[Text] = Field([])
    files_hash: Annotated[str, Field(pattern=HASH)] | None = None
    force: bool | None = None
    force_upload: bool | None = None  # These three have had their effect in the client.
    resolve_symlinks: bool | None = None
    gzip: bool | None = None


class Registry(Model):
    type: Literal["registry", "gcp", "aws"]
    username: Text = ""
    password: Text = Field("", repr=False)
    service_account_json: Text = Field("", repr=False)
    aws_access_key_id: Text = ""
    aws_secret_access_key: Text = Field("", repr=False)
    aws_region: Text = ""

    def login(self) -> tuple[str, str]:
        if self.type == "aws":
            instead = "Give the user AWS, with the output of `aws ecr get-login-password`."
            raise lacking("from_aws_registry", instead)
        if self.type == "gcp":
            return "_json_key", self.service_account_json
        return self.username, self.password


class BuildStart(Model):
    from_image: Filled | None = None
    from_template: Filled | None = None
    from_image_registry: Registry | None = None
    force: bool | None = None
    steps: Annotated[list[TemplateStep], at_most(MAX_INSTRUCTIONS)] = Field([])
    start_cmd: Text | None = None
    ready_cmd: Text | None = None


def _quoted(text: str) -> str:
    """As one word, in which variables are still expanded."""
    return '"' + re.sub(r'([\\"])', r"\\\1", text) + '"'


class _Writer:
    def __init__(self, user: str) -> None:
        self.steps: list[Step] = []
        self.files: dict[str, str] = {}
        self.number, self.user, self._expander = 0, user, Expander("\\")

    def add(self, name: str, args: list[str], text: str = "", **flags: str) -> None:
        text = f"{name} {text or ' '.join(args)}"
        self.steps.append(
            Step(name, args, flags, name == "RUN", [], text, self.number, self._expander)
        )

    def run(self, command: list[str], text: str, user: str | None, **flags: str) -> None:
        if other := user not in (None, self.user):
            self.add("USER", [_quoted(user or "")])
        self.add("RUN", command, text, **flags)
        if other:
            self.add("USER", [_quoted(self.user)])

    def take(self, step: TemplateStep) -> None:
        self.number += 1
        args = [check_text("a step's argument", each, empty=True) for each in step.args]
        if len(args) not in _ARITY.get(step.type, range(2, len(args) + 1, 2)):
            raise InvalidError(
                f"step {self.number}, {step.type}, cannot have {len(args)} arguments"
            )
        flags = {"fresh": ""} if step.force else {}
        if step.type == "RUN":
            self.run(in_login_shell(args[0]), args[0], "".join(args[1:]) or None, **flags)
        elif step.type == "COPY":
            self._copy(step.files_hash, *[*args, "", ""][:4], flags=flags)
        elif step.type == "ENV":
            pairs = zip(args[::2], args[1::2], strict=True)
            self.add(
                "ENV",
                [w for k, v in pairs for w in (_quoted(k), _quoted(v), "=")],
                repr(args),
                **flags,
            )
        else:
            self.user = args[0] if step.type == "USER" else self.user
            self.add(step.type, [_quoted(args[0])], **flags)

    def _copy(self, hash: str | None, *args: str, flags: dict[str, str]) -> None:
        source, target, user, mode = args
        if not hash:
            raise InvalidError(f"step {self.number}, COPY, needs filesHash")
        self.files[folder := str(self.number)] = hash
        if "**" in source:  # The upload has only what matched.
            source = glob.escape(posixpath.dirname(re.split(r"[*?\[]", source)[0]))
        flags = flags | {"chown": _quoted(user or self.user)} | ({"chmod": mode} if mode else {})
        words = [
            _quoted(posixpath.normpath(f"{folder}/{source}")).replace("$", "\\$"),
            _quoted(target),
        ]
        self.add("COPY", words, " ".join(args).strip(), **flags)


def recipe(body: BuildStart, image: str, user: str | None) -> Recipe:
    """`user` is that of the template that it starts from. With None, it starts from an image."""
    reference.parse(image)
    writer = _Writer(user or "")
    writer.add("FROM", [image])
    if user is None:
        writer.add("USER", ["0"])
        writer.run(["/bin/sh", "-ec", _PROVISION], "[the user `user`, with sudo]", None)
        writer.user = "user"
        writer.add("USER", ["user"])
        writer.add("WORKDIR", ["/home/user"])
    for step in body.steps:
        writer.take(step)
    login = body.from_image_registry
    logins = {reference.parse(image).registry: login.login()} if login else {}
    request = BuildRequest("", cache=not body.force, logins=logins, sandbox={})
    file = Dockerfile([], [Stage(writer.steps[0], None, writer.steps[1:])])
    return Recipe(file, writer.files, request, body.start_cmd or None, body.ready_cmd or None)
