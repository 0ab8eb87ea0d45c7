import re

import pytest

from tests.api.console.rig import Console, chromium
from tests.rigs.images import busybox_rootfs
from tests.rigs.server import serving

CONFIG = """
allow_networks = ["127.0.0.1/32"]
wildcard_domain = "boxes.localhost"

[tenants.ann]
api_keys = ["ann-secret-key"]

[tenants.bob]
api_keys = ["bob-secret-key"]
"""


@pytest.fixture(scope="session")
def tenants(tmp_path_factory):
    """Its own client is ann's, and bob has nothing."""
    folder, images = tmp_path_factory.mktemp("console"), {"test-busybox": busybox_rootfs()}
    with serving(folder, config=CONFIG, key="ann-secret-key", images=images) as server:
        yield server


@pytest.fixture
def site(tenants):
    yield tenants
    for item in tenants.http.get("/v1/pinfold/sandboxes?state=Terminated").json()["items"]:
        tenants.http.delete(f"/v1/sandboxes/{item['id']}/pinfold/record")
    for kind, key in (("pools", "name"), ("sandboxes", "id"), ("snapshots", "id")):
        for item in tenants.http.get(f"/v1/{kind}").json()["items"]:
            tenants.http.delete(f"/v1/{kind}/{item[key]}")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    # Not for the session, as Playwright keeps an event loop running in this thread.
    with chromium(tmp_path_factory.mktemp("chromium")) as running:
        yield running


@pytest.fixture(scope="module")
def tab(browser, tenants):
    console = Console(browser, tenants)
    console.sign_in(tenants.key)
    return console


@pytest.fixture
def console(tab, site):
    yield tab
    tab.go("images")
    tab.page.evaluate("document.getElementById('toasts').replaceChildren()")
    problems, tab.problems = tab.problems, []
    assert problems == []
    assert all(re.match(rf"(blob:)?(http|ws)://{site.domain}/", url) for url in tab.urls)
    assert not re.search("secret-key", " ".join([*tab.urls, site.log()]))
