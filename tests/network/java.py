"""Java and keytool with a sandbox's CA. Being slow, these run by `scripts/test slow java`."""

import os
import subprocess

import pytest

from pinfold import PinfoldWarning, Sandbox
from tests.network.test_trust import BARE, BOUND, HELLO, own_ca
from tests.rigs.network import TOKEN, inside
from tests.sandbox.rig import output
from tests.support import need_program

FETCH = """class Fetch { public static void main(String[] a) throws Exception {
  System.out.write(new java.net.URL(a[0]).openStream().readAllBytes()); System.out.flush(); } }"""
JAVA = "java -XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)


@pytest.fixture(scope="module")
def fetch(tmp_path_factory):
    """A folder with a compiled Java client."""
    (folder := tmp_path_factory.mktemp("java")).joinpath("Fetch.java").write_text(FETCH)
    subprocess.run([need_program("javac"), "-nowarn", "Fetch.java"], cwd=folder, check=True)
    return folder


@inside
def test_java_on_the_hosts_root_verifies_with_no_variables(rig, fetch):
    command = f"{BARE}{JAVA} Fetch https://allowed.test/"
    with Sandbox(fetch, **BOUND) as box:
        assert output(box, command) == HELLO
    with Sandbox(fetch, allow=["allowed.test"]) as box:  # It does not trust the rig's own CA.
        assert "PKIX" in box.run(command).stderr


def keytool(store, *arguments):
    options = ["-J-Dkeystore.pkcs12.certProtectionAlgorithm=NONE", "-J-XX:TieredStopAtLevel=1"]
    options += ["-J-Dkeystore.pkcs12.macAlgorithm=NONE", "-storepass", "changeit"]
    return subprocess.check_output(
        [need_program("keytool"), *options, "-keystore", store, *arguments], text=True
    )


@inside
def test_a_jdk_in_an_image_trusts_the_ca_beside_its_own(rig, busybox, tmp_path):
    """Since Java 18, a JDK's store is PKCS#12 with no password."""
    store, place = tmp_path / "cacerts", "/opt/jdk/lib/security/cacerts"
    keytool(
        store, "-importcert", "-noprompt", "-alias", "rig", "-file", rig.ca, "-storetype", "pkcs12"
    )
    with Sandbox(image=busybox) as box:
        output(box, f"mkdir -p {os.path.dirname(place)}")
        box.rootfs.write(place, store.read_bytes(), mode=0o644)
        with_jdk = box.snapshot()
    with Sandbox(snapshot=with_jdk, **BOUND) as box:
        store.write_bytes(box.rootfs.read(place))
        listed = keytool(store, "-list", "-rfc")
        assert own_ca(box) in listed and rig.ca.read_text() in listed
        output(box, f"touch {place}")
        later = box.snapshot()
    with Sandbox(snapshot=later) as box:
        store.write_bytes(box.rootfs.read(place))
        assert "contains 1 entry" in (listed := keytool(store, "-list")) and "rig," in listed
        output(box, f"echo damaged >{place}")
        damaged = box.snapshot()
    with pytest.warns(PinfoldWarning, match="keytool"), Sandbox(snapshot=damaged, **BOUND) as box:
        assert box.rootfs.read(place) == b"damaged\n"
    for snapshot in (with_jdk, later, damaged):
        snapshot.delete()
