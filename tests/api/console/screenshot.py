"""Draws docs/console.png from a real server: `python -m tests.api.console.screenshot`."""

import tempfile
from pathlib import Path

from tests.api.console.rig import Console, chromium
from tests.rigs.server import serving

WORK = """
import time
held = []
for step in range(1, 9):
    held.append(bytearray(12 << 20))
    sum(n * n for n in range(step % 3 * 4_000_000))
    print(f"epoch {step}/8  loss {1 / step:.3f}", flush=True)
    time.sleep(1.5)
"""

with (
    tempfile.TemporaryDirectory() as folder,
    serving(Path(folder)) as site,
    chromium(folder) as app,
):
    limits = {"cpu": "2", "memory": "1Gi"}
    id = site.create(metadata={"name": "train-small"}, resourceLimits=limits, timeout=3600)
    site.run(id, f"cat >train.py <<'END'{WORK}END")
    console = Console(app, site, viewport={"width": 1280, "height": 740}, color_scheme="dark")
    console.sign_in(site.key)
    console.go(f"sandboxes/{id}/terminal")
    console.type("PS1='$ '; clear")
    console.button("New shell").click()
    console.sees("Shell 2")
    console.button("Shell 1").click()
    console.type("python3 train.py")
    console.sees("epoch 8/8")
    console.page.screenshot(path=Path(__file__).parents[3] / "docs/console.png")
