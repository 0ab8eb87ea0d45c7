"""Harbor tasks on the image `base`."""

import json

from tests.cli.rig import write

FETCH = "curl -sf --max-time 20 http://{}/ >/dev/null"
TASKS = {
    "dockerfile": {
        "Dockerfile": "FROM base\nWORKDIR /app\nRUN echo built >built\n",
        "solve": "seq 3 >answer; cat built >>answer",
        "check": "[ \"$(cat /app/answer)\" = $'1\\n2\\n3\\nbuilt' ]",
    },
    "compose": {
        "Dockerfile": "FROM base\n",
        "docker-compose.yaml": """
services:
  main: {depends_on: {cache: {condition: service_healthy}}}
  cache:
    image: base
    command: redis-server --protected-mode no
    healthcheck: {test: redis-cli ping, interval: 100ms, retries: 300}
""",
        "solve": "redis-cli -h cache set key value",
        "check": '[ "$(redis-cli -h cache get key)" = value ]',
    },
    "allowlist": {
        "toml": 'docker_image = "base"\nnetwork_mode = "allowlist"\n'
        'allowed_hosts = ["allowed.test"]\n[verifier]\nnetwork_mode = "no-network"\n',
        "solve": f"{FETCH.format('allowed.test')} && ! {FETCH.format('other.test')} && touch /ok",
        "check": f"[ -e /ok ] && ! {FETCH.format('allowed.test')}",
    },
    "sudo": {
        "Dockerfile": "FROM base\nRUN useradd -m agent\n"
        "RUN echo 'agent ALL=NOPASSWD: ALL' >>/etc/sudoers\n",
        "toml": '[agent]\nuser = "agent"\n',
        "solve": "whoami >/tmp/who; sudo sh -c 'id -u >/etc/answer'",
        "check": '[ "$(cat /tmp/who /etc/answer | xargs)" = "agent 0" ]',
    },
}


def write_task(folder, task):
    task, reward = dict(task), "/logs/verifier/reward.txt"
    write(folder / "task.toml", f'version = "1.0"\n[environment]\n{task.pop("toml", "")}')
    write(folder / "instruction.md", "Do the task.\n")
    write(folder / "solution/solve.sh", f"#!/bin/bash\n{task.pop('solve')}\n", 0o755)
    check = f"#!/bin/bash\nif {task.pop('check')}; then echo 1; else echo 0; fi >{reward}\n"
    write(folder / "tests/test.sh", check, 0o755)
    (folder / "environment").mkdir()
    for name, text in task.items():
        write(folder / "environment" / name, text)
    return folder


def rewards(jobs):
    """Of each trial, or else what went wrong with it."""
    trials = [json.loads(path.read_text()) for path in sorted(jobs.glob("*/*/result.json"))]
    return [
        each["exception_info"] or each["verifier_result"]["rewards"]["reward"] for each in trials
    ]
