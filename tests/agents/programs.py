"""The real agents and uv, at pinned versions, in the tests' cache. Run this to install them."""

import subprocess
import sys

from tests.support import cache_folder, need

AGENTS = (
    "@anthropic-ai/claude-code@2.1.358",
    "@openai/codex@0.177.3",
    "@google/gemini-cli@0.72.0",
    "opencode-ai@1.19.5",
)


def prefix():
    """Where `npm install --global` has put them."""
    path = cache_folder() / "agents-1"
    need(path.exists(), "the agents are not installed; run scripts/test agents")
    return path


def install():
    target = cache_folder() / "agents-1"
    if target.exists():
        return
    partial = target.with_suffix(".partial")
    quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
    subprocess.run(["npm", "install", "--global", *quiet, "--prefix", partial, *AGENTS], check=True)
    # Two of them put their binary in place with a script, which needs no network.
    for script in ("@anthropic-ai/claude-code/install.cjs", "opencode-ai/postinstall.mjs"):
        path = partial / "lib/node_modules" / script
        sandboxed = [sys.executable, "-m", "pinfold", "run", "--no-config", "--workspace", partial]
        subprocess.run([*sandboxed, "--cwd", path.parent, "--", "node", path], check=True)
    partial.rename(target)


if __name__ == "__main__":
    install()
