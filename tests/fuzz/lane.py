"""Fuzz Pinfold's parsers with atheris. docs/internals/reliability.md has the method."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The code that guides each group of targets. Instrumenting more would only slow the start.
_GUIDES = {
    "fields answers": "protocol.frames backends.channel client.files client.processes",
    "diffs diffs_of_texts": "execd.patch",
    "layers layer_stacks": "images.tar images.unpack images.merged",
    "manifests": "images.manifest images.reference",
    "requests tls_names policies": "network.sniff network.requests network.verdict spec.network",
    "joins member_queries": "spec.joins spec.network network.dns network.local",
    "http2 grpc_messages": "network.http2 network.exchange network.mask",
    "syns trust_stores": "network.syn kernel.nftables trees.truststores",
    "docker_creates docker_requests docker_contexts": "api.docker images.tar",
}
GUIDES = {name: code.split() for names, code in _GUIDES.items() for name in names.split()}


def fuzz(name, seconds, flags):
    import atheris

    from tests.fuzz.targets import TARGETS

    guides = tuple(f"pinfold.{module}" for module in GUIDES[name])
    for module in [m for n, m in sys.modules.items() if n.startswith(guides)]:
        own = [v for v in vars(module).values() if getattr(v, "__module__", "") == module.__name__]
        methods = [v for each in own if isinstance(each, type) for v in vars(each).values()]
        for function in own + methods:
            if hasattr(function, "__code__"):
                atheris.instrument_func(function)
    corpus = Path(tempfile.mkdtemp())
    for number, seed in enumerate(TARGETS[name].seeds()):
        (corpus / str(number)).write_bytes(seed)
    inputs, started, told = 0, time.process_time(), 0

    def one(data):
        nonlocal inputs, told
        TARGETS[name](data)
        inputs += 1
        if (spent := int(time.process_time() - started)) > told:  # Not the clock's: it is niced.
            print(f"#{inputs} in {(told := spent)} s", file=sys.stderr, flush=True)
            if spent >= seconds:
                os._exit(0)

    atheris.Setup([name, str(corpus), *flags], one)
    atheris.Fuzz()


def confined(name, options, findings):
    """With no network, and nothing writable but a small tmpfs: a finding may be an escape."""
    flags = [f"-seed={options.seed}", f"-artifact_prefix={findings}/{name}-", "-timeout=120"]
    flags += ["-max_len=4096", f"-runs={options.runs}"]
    with tempfile.TemporaryDirectory() as scratch:
        bwrap = "bwrap --unshare-all --unshare-user --uid 0 --gid 0 --cap-add ALL --die-with-parent"
        bwrap = [*bwrap.split(), "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
        bwrap += ["--bind", findings, findings, "--tmpfs", scratch, "--setenv", "TMPDIR", scratch]
        command = [sys.executable, "-m", __spec__.name, "--inside", name, str(options.seconds)]
        done = subprocess.run(["nice", *bwrap, *command, *flags], capture_output=True)
    said = (done.stdout + done.stderr).decode(errors="replace")
    inputs, edges, spent = (
        max(map(int, re.findall(pattern, said, re.MULTILINE)), default=0)
        for pattern in (r"^#(\d+)", r" cov: (\d+)", r"^#\d+ in (\d+) s")
    )
    failed = done.returncode != 0 or not edges
    line = f"{name}: {inputs:,} inputs in {spent} s of CPU, {edges} edges"
    print(f"{line}, FAILED\n{said[-3000:]}" if failed else line, flush=True)
    return inputs, failed


def main():
    if sys.argv[1:2] == ["--inside"]:
        fuzz(sys.argv[2], int(sys.argv[3]), sys.argv[4:])
    parser = argparse.ArgumentParser(prog="scripts/test fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=" ".join(GUIDES))
    parser.add_argument("--runs", type=int, default=-1, help="the most inputs for each target")
    parser.add_argument("--quick", action="store_const", const=500, dest="runs", help="as CI does")
    parser.add_argument("--seconds", type=int, default=60, help="of CPU time for each target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    if unknown := set(options.targets) - set(GUIDES):
        parser.error(f"there is no target {unknown.pop()}")
    findings = tempfile.mkdtemp(prefix="pinfold-findings-")
    with ThreadPoolExecutor(options.jobs) as pool:
        names = options.targets or GUIDES
        results = list(pool.map(lambda name: confined(name, options, findings), names))
    inputs, failed = map(sum, zip(*results, strict=True))
    if not os.listdir(findings):
        os.rmdir(findings)
    print(f"fuzz: {inputs:,} inputs fuzzed, {failed} findings")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
