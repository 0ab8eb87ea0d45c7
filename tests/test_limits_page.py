"""docs/reference/limits.md has every `MAX_` constant of the source, with its present value."""

import re
from pathlib import Path

TOP = Path(__file__).parent.parent
SOURCE = TOP / "src/pinfold"
ROWS = [
    line
    for line in (TOP / "docs/reference/limits.md").read_text().splitlines()
    if line.startswith("| ")
]

# For each module: a constant, less its MAX_, and how its row begins. With a dash it has no row,
# as it is a cache's size, is out of a caller's sight, or is on the page that the comment names.
WHERE = {
    "execd.archives": "ARCHIVE_DEPTH Depth of directories in an archive",
    "rootfs.container": "FILL_DEPTH Depth of directories that fill",
    "api.docker.catalog": "OWN_IMAGES A sandbox's own",
    "api.docker.config": "PUBLISHED A container's mounts; LOG_BYTES A container's log",
    "api.docker.engine": "OWN_CONTAINERS A sandbox's own; OWN_VOLUMES A sandbox's own; "
    "OWN_NETWORKS A sandbox's own",
    "api.docker.events": "EVENTS Kept events; EVENT_BYTES Kept events",
    "api.docker.http": "HEAD A request to; JSON A request to; QUERY_FIELDS A request to",
    "api.docker.mounts": "MOUNTS A container's mounts",
    "api.docker.records": "DOCKER_NAME The name of a container",
    "api.docker.inside": "PORT_CONNECTIONS Connections to one socket; OWN_PORTS A sandbox's own",
    "api.docker.server": "DOCKER_CONNECTIONS Connections to one socket",
    "api.docker.streams": "IDLE_EXECS Kept events; EXEC An exec's; DETACHED_EXECS Execs that",
    "build.tunnels": "TUNNELS Hosts that a sandbox's pulls",
    "build.uploads": "UPLOAD An archive, a context",
    "cli.build_options": "BUILD_SECRET Mounts of one",
    "build.mounts": "RUN_MOUNTS Mounts of one",
    "plugins.transfer": "TRANSFER_DEPTH Depth of directories that a plug-in",
    "cli.docker": "SOCKET_PATH The path of the socket",
    "api.e2b.code": "BODY One message",
    "api.e2b.files": "PARTS Files in one upload",
    "api.e2b.rpc": "MESSAGE One message",
    "api.e2b.sandboxes": "FORKS Forks",
    "api.e2b.metrics": "READINGS Readings",
    "api.e2b.secrets": "SECRET A tenant's stored secrets",
    "api.native.images": "OPTIONS A request for work on images; UNSENT A request for work on",
    "service.node.own_images": "TENANT_CONFIG The config of a tenant's",
    "service.processes.jobs": "ENDED Commands that have ended",
    "service.resources.builds": "TAGS A template's build; BUILD_LOG A template's build; "
    "READY_SECONDS A template's ready; UPLOAD_AGE A template's uploads",
    "service.resources.helpers": "HELPER_SECONDS A build or a push on",
    "service.resources.secrets": "SECRETS A tenant's stored secrets",
    "api.local_console.reviews": "UNSEEN_SECONDS A review that the page",
    "api.native.watching": "JUDGED Changed paths",
    "service.files.listening": "LISTED_PORTS Listening ports",
    "api.e2b.views": "LISTED Sandboxes or snapshots",
    "api.middleware": "HEADERS A request's headers",
    "api.flow": "BODY A JSON body; STALL A reply that",
    "api.header_limit": "HEAD A request's line",
    "api.mcp.content": "IMAGE Images from; IMAGES Images from; PATH -",
    "api.mcp.output": "KEPT Output kept; KEPT_IN_ALL Output kept",
    "api.mcp.session": "SNAPSHOTS Snapshots in; ENTRIES A page |; SEARCHED The search; BLOCKED -",
    "api.mcp.tools": "TEXT The text of",
    "api.native.routes": "DIFF A diff as a body",
    "api.opensandbox.environment": "FILE The file at; VARIABLES The file at",
    "api.opensandbox.events": "LINE A line in one",
    "api.opensandbox.files": "METADATA An uploaded part",
    "api.parsing": "PAGE A page of a list; VALUES Values in; ITEMS Any other; FIELDS Any other",
    "api.upload": "HEAD An uploaded part",
    "build.dockerfile": "BYTES A Dockerfile; LINES In a Dockerfile; INSTRUCTIONS In a Dockerfile; "
    "WORDS In a Dockerfile; DIRECTIVE In a Dockerfile; PATTERNS Patterns in; WILDCARDS Patterns in",
    "build.expansion": "EXPANDED All that a Dockerfile; PATTERN_SECONDS All that a Dockerfile",
    "cli.ssh_agent": "AGENT_CONNECTIONS Connections to a forwarded ssh-agent",
    "cli.config": "BYTES `pinfold.toml`; ENTRIES Entries of one key",
    "rootfs.reviews": "DAYS The age of a kept review",
    "backends.named.log": "LOG_FILE A named sandbox's log",
    "cli.agent.home": "LINKS Links followed in a preset; COPIED Links followed in a preset",
    "cli.agent.login": "LOGINS Web pages; URL Web pages; CALLBACK_SECONDS Web pages",
    "cli.reporting": "BLOCKED_SHOWN -",
    "rootfs.held": "FOLDERS Directories searched by; BYTES Directories searched by",
    "network.approvals": "OPEN Open questions; WAIT_SECONDS Open questions; TARGET Open questions",
    "network.answers": "ANSWERS Real addresses; CANDIDATES Real addresses",
    "network.authority": "LEAVES -",
    "network.enforcer": "ADDRESSES Lookups at once",
    "network.environment": "GIT_HELPERS git's credential helpers",
    "network.exchange": "EDITED_BODIES Request bodies",
    "network.http2": "BUFFERED What intercepted HTTP/2",
    "network.http2_peer": "STREAMS HTTP/2 streams; FRAME HTTP/2 streams; "
    "STREAM_WINDOW The HTTP/2 window; CONNECTION_WINDOW The HTTP/2 window",
    "network.gateway": "MIRRORS Rules",
    "network.synthetic_addresses": "NAMES Names with",
    "network.sniff": "HEAD An HTTP head; HELLO An HTTP head",
    "network.listeners": "QUERIES DNS queries; QUERY_BYTES DNS queries",
    "evals.formats.config": "REPEATS Repeats; SUITES Suites in",
    "evals.formats.items": "ITEMS Items; PYTHON_LIST A list in a cell",
    "evals.formats.payload": "FILES A `workdir`; BYTES A `workdir`",
    "evals.formats.seal": "FILES A bundle; BYTES A bundle",
    "evals.formats.sheets": "TITLE_ROWS -; COLUMNS Suites in; UNUSED Suites in",  # eval-formats.md
    "evals.formats.text": "FILE A config",
    "evals.record.adapter": "BYTES -",  # eval-formats.md
    "evals.record.sandboxed": "CHANGES Changed files; DESTINATIONS Network destinations",
    "execd.edits": "DEPTH Depth of",
    "execd.idempotency": "RECORDS Results kept; BYTES Results kept; RUNS Separate runs",
    "execd.link": "STREAMS Open requests in",
    "execd.patch.model": "FILES Its lines; LINES Its lines; FILE_BYTES A file that it; "
    "PATH_BYTES A path in it; PATH_NAMES A path in it",
    "execd.root": "LINKS Links in one",
    "execd.spawn": "ARGUMENT One argument",
    "images.archives": "MEMBERS Members",
    "images.credentials": "FILE Docker's `config.json`",
    "images.limits": "LAYERS Layers in an; ENTRIES Entries in a layer; PATH A path in a layer; "
    "REMEMBERED Memory for; TAR_HEADER A path in a layer; MANIFEST A manifest; CONFIG A manifest; "
    "INDEX_DEPTH Nested",
    "images.reference": "NAME A name without",
    "images.registry": "WAIT Tries in a row; ANSWER A manifest",
    "images.transport": "REDIRECTS Nested",
    "rootfs.git.config": "BYTES git reading; INDEX_BYTES A git index",
    "rootfs.git.directory": "ENTRIES Mirrored files; READ_BYTES A git index",
    "rootfs.git.discovery": "CLOSURES Times that a sandbox closes",
    "rootfs.git.ending": "NEW_REPOSITORIES Git directories that are checked",
    "rootfs.git.formats": "CHANGED_SETTINGS Git settings",
    "rootfs.git.user": "FILE_BYTES Your global ignore",
    "rootfs.git.repositories": "REPOSITORIES Git repos; ALTERNATES A repository's; "
    "TIPS A repository's",
    "runtimes.namespaces.zygote": "ZYGOTES Image users",
    "rootfs.tools": "LINKS_IN_A_BIN Links followed",
    "host.wire": "FDS -",
    "kernel.walk": "LINKS Links in one; PATH -; HELD -",
    "protocol.accounts": "FILE An image's; ID A uid",
    "protocol.frames": "MESSAGE A request to; DIFF A diff to; "
    "FRAME -; DATA -; VALUES -; DEPTH -",  # protocol.md
    "backends.channel": "ID -; EVENT_VALUES -; RESULT_VALUES -",  # protocol.md
    "backends.local.connection": "STALE_FRAMES -; IN_PARTS -; STREAMS -",  # protocol.md
    "client.files": "READ One `read`; ENTRIES One `list`",
    "backends.local.history": "DEPTH Layers in a chain; LAYERS Layers in an",
    "client.notebook.context": "OUTPUT A cell's output",
    "client.notebook.document": "FILE A notebook file",
    "client.notebook.interpreter": "CODE Code in; CONTEXTS Contexts",
    "client.notebook.messages": "DEPTH Nesting; DIGITS Nesting",
    "client.pool": "SIZE A `Pool`",
    "client.processes": "OUTPUT Output in a",
    "service.processes.cells": "OUTPUT A cell's output",
    "service.node.checks": "METADATA `metadata`; METADATA_SIZE `metadata`; MOUNTS Vol; HOOKS Vol",
    "service.cluster.placement": "IMAGES -",
    "service.cluster.replica": "OFFERS Nodes",
    "service.processes.commands": "TEXT Commands",
    "service.processes.table": "REMEMBERED Commands; LOG Background; LOGS Background",
    "service.tenants.fairness": "UNCOUNTED Buffered output",
    "service.files.filesystem": "ENTRIES Entries in a listing; EDITED A file for; "
    "ACCOUNTS The names of",
    "service.managed.sandbox": "EVENTS An entrypoint's; OUTPUT An entrypoint's",
    "service.resources.origins": "NAMESAKES Snapshots of one name",
    "service.resources.networks": "TENANT_NETWORKS A tenant's networks",
    "service.resources.pools": "POOLS A tenant's pools",
    "service.ports": "CONNECTIONS Connections to its; HEAD A port's; MESSAGE A WebSocket",
    "service.processes.relay": "STREAMS Open requests on; VALUES Values in",
    "service.files.search": "PATTERNS Alternatives; EXPANDED Alternatives",
    "service.settings": "FILE `pinfold.toml`",
    "service.processes.shells": "SESSIONS Sessions",
    "service.processes.terminals": "TERMINALS Sessions",
    "service.files.watches": "WATCHES Watchers",
    "share.cells.extras": "POINTS Points; VALUE Points",
    "spec.joins": "NETWORKS Networks that; NAMES Networks that; MEMBERS Members of one network",
    "spec.limits": "GPUS A count of GPUs; FORKS Sandboxes from one",
    "spec.network": "RULES Rules",
    "spec.checks": "PATHS Paths in each; TIMEOUT A timeout; VARIABLE One variable; NAME A sandbox",
    "spec.secrets": "ENTRIES Credentials; VALUE_BYTES A secret's",
    "spec.toml": "KEY_PARTS In any TOML; CONTAINERS In any TOML; WORD In any TOML",
    "trees.diff": "FILE_BYTES A file in a diff; FILE_LINES A file in a diff; TOTAL_BYTES All the",
    "trees.index": "WITNESSES -; WITNESS_BYTES -",
    "trees.truststores": "STORE A trust store",
    "trees.links": "LINKS Links in one",
}
ROW_OF = {
    (module, name): start
    for module, text in WHERE.items()
    for name, start in (each.split(" ", 1) for each in text.split("; "))
}
UNITS = {"": 1, " Ki": 1 << 10, " Mi": 1 << 20, " Gi": 1 << 30, " years": 365 * 86400}


def constants():
    """Each with the text of its value."""
    for path in SOURCE.rglob("*.py"):
        module = ".".join(path.relative_to(SOURCE).with_suffix("").parts)
        for names, values in re.findall(r"^(_?MAX_[\w, ]+) = ([^#\n]+)", path.read_text(), re.M):
            for name, value in zip(names.split(", "), values.split(", "), strict=True):
                yield (module, name.lstrip("_").removeprefix("MAX_")), value


def figures(start):
    cells = " ".join(row.split(" | ")[1] for row in ROWS if row.startswith(f"| {start}"))
    found = re.findall(rf"(\d+(?:,\d{{3}})*)({'|'.join(sorted(UNITS, reverse=True))})", cells)
    return [int(n.replace(",", "")) * UNITS[unit] - ("Under" in cells) for n, unit in found]


def test_every_constant_is_accounted_for():
    assert dict(constants()).keys() == ROW_OF.keys()


def test_each_row_gives_its_constants_value():
    tabled = [(key, value) for key, value in constants() if ROW_OF.get(key, "-") != "-"]
    assert len(tabled) > 100
    assert [key for key, value in tabled if eval(value, {}) not in figures(ROW_OF[key])] == []
