"""The real agents and uv, installed once into the test cache."""

import subprocess
import sys

from tests.support import installed, need_program

AGENTS = (
    "@anthropic-ai/claude-code@2.1.358",
    "@openai/codex@0.177.3",
    "@google/gemini-cli@0.72.0",
    "opencode-ai@1.19.5",
)


def prefix():
    def install(folder):
        command = [need_program("npm"), "install", "-g", "--no-audit", "--prefix", folder, *AGENTS]
        subprocess.run(command, check=True, umask=0o022)

    return installed("agents-1", install)


def uv():
    def install(folder):
        command = [sys.executable, "-m", "pip", "install", "-q", "--target", folder, "uv"]
        subprocess.run(command, check=True, umask=0o022)

    return installed("uv-1", install) / "bin/uv"


if __name__ == "__main__":
    prefix()
    uv()
