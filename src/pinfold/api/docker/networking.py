"""Which networks there are, and how a container is put on one."""

from __future__ import annotations

import hashlib
import ipaddress

from pinfold.api.docker import config as configs
from pinfold.api.docker.engine import Container, Engine
from pinfold.api.docker.http import ApiError, bad
from pinfold.api.docker.schema import Json, refusal
from pinfold.backends.local import networks as shared
from pinfold.spec.errors import printable
from pinfold.spec.joins import MAX_NAMES, Join
from pinfold.spec.network import Network, Policy

BUILT_IN = {"bridge": "bridge", "host": "host", "none": "null"}  # With their drivers.
_BRIDGE = "10.208.0.0/22"


def every(engine: Engine) -> list[Json]:
    built_in: list[Json] = [
        {
            "id": hashlib.sha256(f"{engine.folder} {name}".encode()).hexdigest(),
            "name": name,
            "subnet": _BRIDGE if name == "bridge" else None,
            "created": 0,
            "internal": False,
            "attachable": False,
            "labels": {},
        }
        for name in BUILT_IN
    ]
    return [*built_in, *engine.networks.all()]


def find(engine: Engine, ref: str) -> Json:
    known, name = every(engine), "bridge" if ref == "default" else ref
    found = [each for each in known if name in (each["name"], each["id"])]
    found = found or [each for each in known if ref and each["id"].startswith(ref)]
    if len(found) != 1:
        raise ApiError(404, "network_not_found", f"network {printable(ref, 300)} not found")
    return found[0]


def endpoint(engine: Engine, ref: str, given: Json) -> Json:
    """A container's place on a network, as it is stored."""
    if ref == "host" or ref.startswith("container:"):
        raise refusal(f"NetworkMode={ref}", configs.OWN_NAMESPACES)
    network, address = find(engine, ref), given["IPAMConfig"]["IPv4Address"]
    if network["name"] == "host":
        raise refusal("NetworkMode=host", configs.OWN_NAMESPACES)
    aliases = [configs.check_host_name("Aliases", name) for name in given["Aliases"]]
    if network["name"] in BUILT_IN and (aliases or address):
        raise bad("aliases and fixed addresses are only for networks that you have made")
    if len(aliases) > MAX_NAMES - 3:
        raise bad(f"a container has at most {MAX_NAMES - 3} aliases on a network")
    try:
        if address and ipaddress.ip_address(address) not in ipaddress.ip_network(network["subnet"]):
            raise ValueError
    except ValueError:
        raise bad(f"{printable(address, 40)} is not in {network['subnet']}") from None
    links = []
    for link in given["Links"]:
        target, _, alias = link.partition(":")
        alias = (alias or target).rpartition("/")[2]
        links.append([target, configs.check_host_name("Links", alias)])
    kept = {key: network[key] for key in ("id", "name", "subnet", "internal")}
    return kept | {"aliases": aliases, "address": address or None, "links": links}


def names(container: Container, place: Json) -> list[str]:
    """As with Docker, the default network has none."""
    own = [container.name, *place["aliases"], container.id[:12], container.config["Hostname"]]
    return [] if place["name"] in BUILT_IN else [*dict.fromkeys(own)]


def join(engine: Engine, container: Container, place: Json) -> Join:
    find(engine, place["id"])  # It may have been removed while the container was stopped.
    shared.create(place["subnet"], place["id"])
    return Join(
        place["id"], tuple({n.lower(): 0 for n in names(container, place)}), place["address"]
    )


def egress(endpoints: list[Json], imposed: Network | None) -> Network | None:
    if not any(each["subnet"] for each in endpoints):
        return None
    if imposed and imposed.policy and any(not each["internal"] for each in endpoints):
        return imposed
    return Network("allowlist", Policy())


def hosts_file(engine: Engine, container: Container, addresses: dict[str, str]) -> str:
    hostname, domain = container.config["Hostname"], container.config["Domainname"]
    own = f"{hostname}.{domain} {hostname}" if domain else hostname
    lines = [("127.0.0.1", "localhost"), ("::1", "localhost ip6-localhost ip6-loopback")]
    lines += configs.extra_hosts(container.host)
    for place in container.definition["endpoints"]:
        for target, alias in place["links"]:
            if address := engine.live(engine.find(target).sandbox).addresses.get(place["id"]):
                lines.append((address, alias))
    lines += [(address, own) for address in addresses.values() or ["127.0.0.1"]]
    return "".join(f"{address}\t{name}\n" for address, name in lines)
