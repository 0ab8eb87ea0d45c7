"""The environment variables that a gateway adds, around those that are already given. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote

from pinfold.network.netns import PROXY_PORT
from pinfold.spec.network import SCHEME_PORTS, format_endpoint
from pinfold.spec.secrets import Vault

CA_VARIABLES = (
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
)
MAX_GIT_HELPERS = 64 * 1024  # Bytes. A variable of 128 KiB would keep every command from starting.
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_WORD = re.compile(r"[\w.+/=:@-]+", re.ASCII)  # It needs no quotes, from git or from its shell.


def _cases(name: str, env: Mapping[str, str]) -> list[str]:
    return [env[each] for each in (name, name.upper()) if each in env]


def proxy_variables(given: Mapping[str, str], host: Mapping[str, str]) -> dict[str, str]:
    """Clients differ on which letter case wins, so the two are set, or left alone, together."""
    hosts_own = {v for name in ("http", "https", "all") for v in _cases(f"{name}_proxy", host) if v}
    env = {}
    for name in ("http_proxy", "https_proxy"):
        chosen = _cases(name, given) or [*filter(None, _cases("all_proxy", given))]
        # The host's own proxy is where the gateway leads, and the sandbox cannot reach it itself.
        if set(chosen) <= hosts_own:
            env[name] = f"http://127.0.0.1:{PROXY_PORT}"
    exempt = " ".join(_cases("no_proxy", given)).replace(",", " ").split()
    # Most clients take a * only by itself.
    env["no_proxy"] = "*" if "*" in exempt else ",".join(dict.fromkeys([*exempt, *_LOOPBACK]))
    return env | {name.upper(): value for name, value in env.items()}


def _logins(vault: Vault) -> Iterator[tuple[str, str]]:
    """Each URL that git may log in to, and the placeholder that is its password."""
    known = {placeholder for _, placeholder in vault.variables if _WORD.fullmatch(placeholder)}
    for binding in vault.bindings:
        in_header = (each.placeholder for each in binding.substitutions if "header" in each.places)
        placeholder = next((each for each in in_header if each in known), None)
        folders = [quote(path[:-2], "/%") for path in binding.paths if path.endswith("/*")]
        for scheme in binding.schemes if placeholder else ():
            for port in binding.ports or [SCHEME_PORTS[scheme]]:
                sites = (f"{scheme}://{format_endpoint(host, port)}" for host in binding.hosts)
                yield from ((site + f, placeholder or "") for site in sites for f in folders)


def git_variables(given: Mapping[str, str], vault: Vault) -> dict[str, str]:
    """A credential helper for each secret, as `git -c` would pass it on. The user's come first."""
    name, added = "GIT_CONFIG_PARAMETERS", ""
    # git takes the first helper that answers, and that should be the one for the longest path.
    for url, placeholder in sorted(_logins(vault), key=lambda login: -login[0].count("/")):
        user = "case $(cat) in *username=*) ;; *) echo username=x-access-token;; esac"
        entry = f" 'credential.{url}.helper=!f() {{ {user}; echo password={placeholder}; }}; f'"
        if len(added) + len(entry) > MAX_GIT_HELPERS:
            break
        added += entry
    return {name: (given.get(name, "") + added).strip()} if added else {}
