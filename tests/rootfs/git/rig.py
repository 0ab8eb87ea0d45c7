"""A clone with an upstream, a sandbox on it, and a canary that shows what the host's git ran."""

import contextlib
import warnings

from pinfold import Sandbox
from tests.sandbox.rig import output


class Checkout:
    def __init__(self, user):
        self.user, self.path, self.up = user, user.project, user.home / "up"
        self.canary = user.home / "ran"
        self.payload = f"'touch {self.canary}; false'"
        self.notices = []
        user.host(
            "git init -q ~/up; cd ~/up; echo one >file; git add .; git commit -qm first\n"
            "git branch other; git clone -q ~/up ~/project"
        )

    def host(self, script):
        return self.user.host(script)

    def add_submodule(self, checked_out):
        self.host("git submodule -q add ~/up libs/sub; git commit -qm sub")
        if not checked_out:
            self.host("git submodule -q deinit -f libs/sub; rm -rf .git/modules")

    @contextlib.contextmanager
    def sandbox(self, **settings):
        """Gives a function that runs a script inside. The warnings are in `notices` afterwards."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with Sandbox(self.path, tools=False, ro=[self.up], **settings) as self.box:
                box = self.box
                yield lambda script: output(box, ["sh", "-ec", script])
        said = (str(warning.message) for warning in caught)
        self.notices = [text for text in said if "subordinate" not in text]

    def said(self, *words):
        return any(all(word in notice for word in words) for notice in self.notices)

    def obeys(self, script="git status"):
        """Whether the host's git runs the payload."""
        self.canary.unlink(missing_ok=True)
        self.host(f"({script}) >/dev/null 2>&1 || true")
        return self.canary.exists()
