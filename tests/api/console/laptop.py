"""`pinfold console` in Chromium, on real named sandboxes. `scripts/test slow console` runs it."""

import json
import re
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
from playwright.sync_api import expect

from tests.api.console.daily import confirm, upload
from tests.api.console.rig import MARKUP, Console, row, through_proxy
from tests.cli.rig import PINFOLD, write
from tests.rigs.named import remove_all
from tests.support import eventually


@contextmanager
def started(user, *flags, **env):
    process = subprocess.Popen(
        [*PINFOLD, "console", *flags], env=user.env | env, stdout=subprocess.PIPE, text=True
    )
    try:
        link = process.stdout.readline().strip()
        yield SimpleNamespace(
            link=link, url=link.partition("/console")[0], key=link.partition("=")[2]
        )
    finally:
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
        remove_all()


@pytest.fixture
def desk(user):
    with started(user, "--no-open") as running:
        yield running


@pytest.fixture
def console(browser, desk):
    console = Console(browser, desk)
    console.sees("This page is not signed in")
    console.page.goto(desk.link)
    console.sees("Your agents and named sandboxes")
    yield console
    console.context.close()
    assert console.problems == []
    assert desk.key not in " ".join(console.urls)


def state_of(user, name):
    return json.loads(user.pinfold("inspect", name).stdout)["state"]


def test_the_browser_is_signed_in_by_a_private_file_and_no_argument_has_the_key(user, browser):
    write(opener := user.tmp / "browser", f'#!/bin/sh\necho "$@" >{user.tmp}/opened\n', 0o755)
    with started(user, BROWSER=str(opener)) as desk:
        opened = user.tmp / "opened"
        address = eventually(lambda: opened.exists() and opened.read_text().strip())
        file = Path(address.removeprefix("file://"))
        assert desk.key not in address and file.stat().st_mode & 0o777 == 0o600
        (page := browser.new_page()).goto(address)
        expect(page.locator("body")).to_contain_text("No sandboxes yet")
        assert desk.key not in page.url
        page.close()
    eventually(lambda: not file.exists())


def test_a_named_sandbox_is_used_and_looking_at_it_keeps_nothing_running(console, user):
    page = console.page
    loop = ["sh", "-c", "until [ -e end ]; do sleep .1; done"]
    agent = subprocess.Popen([*PINFOLD, "run", "--name", "dev", "--", *loop], **user._options({}))
    console.follow("dev")
    expect(page.get_by_role("figure", name="Memory")).to_contain_text(re.compile(r"\d MiB"))
    console.follow("Terminal")
    console.type("echo typed-$((6 * 7)) | tee note")
    console.sees("typed-42")
    console.follow("Files")
    console.follow("note")
    expect(page.locator(".source")).to_contain_text("typed-42")
    console.follow("project")
    upload(console, end=b"")
    agent.communicate(timeout=60)
    console.sees("The sandbox is stopped")
    assert state_of(user, "dev") == "Stopped"
    console.button("Snapshot").click()
    confirm(console, "Take snapshot")
    console.sees("Snapshot taken")
    (user.project / "note").write_text("spoiled")
    console.button("Roll back").click()
    console.sees("So do those of your workspace")
    confirm(console, "Roll back")
    console.sees("Rolled back")
    assert (user.project / "note").read_text() == "typed-42\n"
    console.button("Fork").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("dev-fork")
    console.button("Start").click()
    console.button("Stop").click()
    confirm(console, "Stop")
    console.button("Remove").click()
    confirm(console, "Remove")
    console.sees("1 sandbox")
    console.follow("Snapshots")
    page.get_by_role("button", name="Delete").click()
    confirm(console, "Delete")
    console.sees("No snapshots yet")


def test_a_host_waits_for_approval(console, user):
    user.pinfold("run", "--name", "asks", "--ask", "-d", "--", "sleep", "1000")
    for host, choice in (("yes.invalid", "For this sandbox"), ("no.invalid", "Refuse")):
        asking = subprocess.Popen(
            [*PINFOLD, "exec", "asks", "sh", "-c", through_proxy(host)], **user._options({})
        )
        console.page.get_by_role("link", name="Approvals 1").click()
        row(console, f"{host}:80").get_by_role("button", name=choice).click()
        if choice != "Refuse":
            confirm(console, "Allow")
        assert ("403" in asking.communicate(timeout=60)[0]) == (choice == "Refuse")
        expect(console.page.get_by_role("link", name="Approvals", exact=True)).to_be_visible()
    console.follow("Networks")
    expect(row(console, "asks")).to_contain_text("yes.invalid:80")
    console.follow("asks")
    console.follow("Network")
    console.button("Allow this host").click()
    confirm(console, "Allow")
    console.sees("Now allowed")


@pytest.mark.parametrize("name", [[], ["--name", "held", "-d"]], ids=["kept", "named"])
def test_a_review_applies_the_chosen_files_and_keeps_the_rest(console, user, name):
    page, project = console.page, user.project
    (project / "both").write_text("old\n")
    script = 'for f in wanted later both .envrc "$0"; do echo "new $f" >"$f"; done'
    user.pinfold("run", "--review", *name, "--", "sh", "-c", script, MARKUP, status=None)
    if name:
        user.pinfold("exec", "held", "sh", "-c", 'until [ -s "$0" ]; do sleep .1; done', MARKUP)
    (project / "both").write_text("mine\n")
    console.follow("Reviews")
    page.get_by_role("button", name="Review").click()
    if name:
        confirm(console, "Stop and review")
    console.sees("3 of 5 changes chosen")
    for careful in (".envrc", "both"):
        expect(page.get_by_label(f"Apply {careful}")).not_to_be_checked()
    page.get_by_role("button", name="wanted").click()
    expect(page.locator(".diff .added")).to_contain_text("new wanted")
    expect(page.locator("main img, #injected")).to_have_count(0)
    for unwanted in ("later", MARKUP):
        page.get_by_label(f"Apply {unwanted}").uncheck()
    (project / "wanted").write_text("just now\n")
    console.button("Apply the chosen").click()
    console.sees("nothing was applied: wanted has changed on the host")
    console.sees("2 of 5 changes chosen")
    for unwanted in ("later", MARKUP):
        page.get_by_label(f"Apply {unwanted}").uncheck()
    page.get_by_label("Apply wanted").check()
    console.button("Apply the chosen").click()
    console.sees("Applied 1 of 5")
    found = {path.name: path.read_text() for path in project.iterdir()}
    assert found == {"both": "mine\n", "wanted": "new wanted\n"}
    page.get_by_role("button", name="Review").click()
    console.sees("of 4 changes chosen")
    console.button("Discard all").click()
    confirm(console, "Discard")
    console.sees("Discarded")
    assert {path.name for path in project.iterdir()} == {"both", "wanted"}


def test_networks_and_disk_use_are_shown(console, user, busybox):
    made = f"""
import httpx2, os
socket = httpx2.HTTPTransport(uds=os.environ["DOCKER_HOST"].removeprefix("unix://"))
post = httpx2.Client(transport=socket, base_url="http://docker").post
post("/networks/create", json={{"Name": "backend"}})
asked = {{"Image": "{busybox}", "Cmd": ["sleep", "1000"]}}
asked["HostConfig"] = {{"NetworkMode": "backend"}}
post("/containers/create?name=db", json=asked)
post("/containers/db/start").raise_for_status()"""
    user.pinfold("docker", "--", PINFOLD[0], "-c", made)
    console.follow("Networks")
    expect(row(console, "backend")).to_contain_text(re.compile(r"/\d+db$"))
    console.follow("Disk")
    expect(row(console, "Image files")).to_contain_text("MiB")


# What a page gets when it tries the console, even with the key.
PROBE = """async ([api, key, id]) => {
  const attempt = (work) => work().catch(() => "refused");
  const headers = {"OPEN-SANDBOX-API-KEY": key};
  const blind = {method: "POST", mode: "no-cors"};
  await attempt(() => fetch(`${api}/v1/sandboxes/${id}/pinfold/stop`, blind));
  return [
    await attempt(async () => (await fetch(`${api}/v1/pinfold/sandboxes`, {headers})).status),
    await attempt(() => new Promise((opened, failed) => Object.assign(
      new WebSocket(`${api.replace("http", "ws")}/v1/sandboxes/${id}/proxy/44772/pty/0/ws`,
        ["pinfold.browser", `pinfold.token.${key}`]), {onopen: opened, onerror: failed}))),
    sessionStorage.getItem("pinfold.key") ?? "refused",
    window.opener ?? "refused",
  ];
}"""


def test_neither_a_sandboxs_page_nor_another_name_nor_a_sandbox_can_use_it(console, user, desk):
    (user.project / "index.html").write_text("<h1>Mine</h1>")
    user.pinfold("run", "--name", "web", "-d", "--", "python3", "-m", "http.server", "8000")
    console.follow("web")
    console.button("Publish port 8000").click()
    with console.context.expect_page() as opened:
        console.follow("Open port 8000")
    expect(opened.value.locator("h1")).to_have_text("Mine")
    assert opened.value.evaluate(PROBE, [desk.url, desk.key, "web"]) == ["refused"] * 4
    assert state_of(user, "web") == "Running"
    path, key = "/v1/pinfold/sandboxes", {"OPEN-SANDBOX-API-KEY": desk.key}
    with httpx2.Client(base_url=desk.url, trust_env=False) as http:
        for headers, status in (
            (key, 200),
            ({}, 401),
            ({"OPEN-SANDBOX-API-KEY": "wrong"}, 401),
            (key | {"Origin": opened.value.url.rstrip("/")}, 403),
            (key | {"Host": "rebound.invalid"}, 403),
        ):
            assert http.get(path, headers=headers).status_code == status
    state = user.env["PINFOLD_HOME"]
    assert user.call("grep", "-rl", desk.key, f"{state}/run").stdout
    script = (
        f"grep -rls {desk.key} {state}; curl -s -w '%{{http_code}}' -o /dev/null {desk.url}{path}"
    )
    assert user.pinfold("run", "--network", "host", "--", "sh", "-c", script).stdout == "401"
