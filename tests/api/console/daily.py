"""A day's jobs, and what the console must not get wrong. `scripts/test slow console` runs them."""

import re
import time
from datetime import datetime

from playwright.sync_api import expect

from tests.api.console.rig import Console, origin, row, sandboxes, through_proxy
from tests.support import eventually


def confirm(console, label):
    console.page.get_by_role("dialog").get_by_role("button", name=label, exact=True).click()


def upload(console, **files):
    given = [{"name": n, "mimeType": "text/plain", "buffer": data} for n, data in files.items()]
    expect(console.button("Upload")).to_be_visible()
    console.page.locator("input[type=file]").set_input_files(given)


def test_a_killed_sandbox_stays_readable_here_and_is_gone_from_the_api(console, site):
    command = ["sh", "-c", "echo last words; exec sleep 1000"]
    id = site.create(metadata={"name": "doomed"}, entrypoint=command)
    console.go(f"sandboxes/{id}")
    console.sees("Output of the entrypointlast words")
    console.button("Kill").click()
    confirm(console, "Kill")
    console.sees("Terminated: it was killed")
    console.page.reload()
    expect(console.page.locator(".pairs")).to_contain_text(re.compile(r"Ended.*\d.*Reasonkilled"))
    expect(console.page.get_by_label("Events")).to_contain_text("Running")
    expect(console.page.locator(".output")).to_have_text("last words\n")
    assert site.http.get(f"/v1/sandboxes/{id}").status_code == 404 and sandboxes(site) == {}
    with site.client("bob-secret-key") as bob:
        for rest in ("record", "logs"):
            assert bob.get(f"/v1/sandboxes/{id}/pinfold/{rest}").status_code == 404
    console.follow("Sandboxes")
    expect(row(console, "doomed")).to_contain_text("Terminated")
    console.button("Remove doomed").click()
    console.sees("No sandboxes yet")


def test_a_listening_port_has_a_link_that_opens_it_and_nothing_else(console, site):
    id = site.create(secureAccess=True)
    console.go(f"sandboxes/{id}")
    console.sees("Nothing is listening")
    site.run(id, "echo served >index.html; python3 -m http.server 8000 >/dev/null 2>&1 &")
    expect(console.page.locator(".ports li")).to_have_text(["Open port 8000"])
    with console.context.expect_page() as opened:
        console.follow("Open port 8000")
    expect(opened.value.locator("body")).to_have_text("served")
    assert opened.value.evaluate("[window.opener, document.referrer]") == [None, ""]
    assert not opened.value.url.startswith(site.url)
    opened.value.close()


def test_a_new_shell_ends_no_other_and_all_are_found_after_signing_in_anew(browser, site):
    id, console = site.create(), Console(browser, site)
    console.sign_in(site.key)
    console.go(f"sandboxes/{id}/terminal")
    console.type("echo first-$((1 + 1)); sleep 1001")
    console.sees("first-2")
    console.button("New shell").click()
    expect(console.button("Shell 2")).to_have_attribute("aria-current", "true")
    console.type("echo second-$(pgrep -cx sleep)")
    console.sees("second-1")
    console.button("Sign out").click()
    console.sign_in(site.key)
    console.sees("second-1")
    console.button("Shell 1").click()
    console.sees("first-2")
    expect(console.page.locator(".xterm-rows")).not_to_contain_text("second")
    console.button("Close shell").click()
    confirm(console, "Close")
    console.sees("second-1")
    assert site.run(id, "pgrep -cx sleep") == "0" and console.problems == []
    console.context.close()


def test_a_rollback_names_what_it_touches_and_changes_say_what_they_count_from(console, site):
    id = site.create(metadata={"name": "work"})
    site.run(id, "touch early")
    site.http.post(f"/v1/sandboxes/{id}/snapshots", json={"name": "good"})
    site.run(id, "touch late")
    console.go(f"sandboxes/{id}/changes")
    console.sees("2 changes")
    console.button("Roll back").click()
    expect(console.page.get_by_role("dialog")).to_contain_text(
        re.compile(r"Roll back work\?.*good")
    )
    confirm(console, "Roll back")
    console.sees("Nothing has changed")
    since = console.page.get_by_label("Compare with").locator("option").first
    expect(since).to_have_text("Since the rollback to good")
    assert site.run(id, "ls") == "early"
    console.follow("Snapshots")
    expect(offer := console.button("Roll work back to good")).to_have_text("Roll back")
    site.http.post(f"/v1/sandboxes/{id}/pinfold/kill")
    expect(offer).to_have_count(0)


def test_a_lifetime_is_extended_and_the_details_follow(console, site):
    def expiry():
        return datetime.fromisoformat(sandboxes(site)[None]["expiresAt"]).timestamp()

    id = site.create(timeout=600)
    before = expiry()
    console.go(f"sandboxes/{id}")
    console.button("Extend").click()
    confirm(console, "Extend")
    console.sees("It now expires")
    assert round(expiry() - before) == 3600
    site.http.patch(f"/v1/sandboxes/{id}/metadata", json={"stage": "second"})
    expect(console.page.locator(".pairs")).to_contain_text("stagesecond")


def test_an_upload_replaces_nothing_unasked_and_says_which_files_arrived(console, site):
    id = site.create(image="test-busybox")
    console.go(f"sandboxes/{id}/files/tmp")
    console.sees("This folder is empty")
    site.run(id, "echo computed >/tmp/result")
    upload(console, result=b"mine")
    console.sees("This folder already has result")
    expect(row(console, "result")).to_have_count(1)
    confirm(console, "Cancel")
    assert site.run(id, "cat /tmp/result; ls -A /tmp") == "computed\nresult"
    upload(console, **{"one": b"1", "x" * 300: b"2", "three": b"3"})
    expect(console.page.get_by_role("alert")).to_contain_text(
        re.compile(r"Uploaded one, three\. x+ did not arrive")
    )
    site.run(id, "touch /tmp/later")
    expect(row(console, "later")).to_have_count(1)


def test_the_server_says_whether_a_blocked_host_is_allowed_now(console, site):
    id = site.create(networkPolicy={"defaultAction": "deny"})
    assert site.run(id, through_proxy("api.corp.invalid")) == "status 403"
    console.go(f"sandboxes/{id}/network")

    def add(action, host):
        console.page.get_by_label("Action").select_option(action)
        console.page.get_by_label("Host", exact=True).fill(host)
        console.button("Add rule").click()

    add("Allow", "api.corp.invalid")
    console.sees("Now allowed")
    add("Deny", "*.corp.invalid")
    expect(console.button("Allow this host")).to_be_visible()
    add("Allow", "https://z.invalid/path")
    expect(console.page.get_by_role("alert")).to_have_text(
        "Give only the host, such as z.invalid, and not a URL."
    )


def slow_double_click(console, control, done):
    """The second click comes once the list has moved up."""
    mouse, box = console.page.mouse, control.bounding_box()
    mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    for count in (1, 2):
        mouse.down(click_count=count)
        mouse.up(click_count=count)
        expect(done).to_have_count(0)


def test_a_double_click_removes_one_rule_and_one_sandbox(console, site):
    rules = [{"action": "deny", "target": f"{name}.invalid"} for name in "abc"]
    id = site.create(networkPolicy={"defaultAction": "allow", "egress": rules})
    console.go(f"sandboxes/{id}/network")
    expect(first := console.button("Remove the rule for a.invalid")).to_be_visible()
    slow_double_click(console, first, first)
    console.button("Remove the rule for c.invalid").click()
    expect(console.page.get_by_label("Rules").locator(".mono")).to_have_text(["b.invalid"])
    for name in ("kept", "gone"):
        ended = site.create(metadata={"name": name})
        site.http.post(f"/v1/sandboxes/{ended}/pinfold/kill")
    console.follow("Sandboxes")
    expect(gone := console.button("Remove gone")).to_be_visible()
    slow_double_click(console, gone, gone)
    console.page.reload()
    expect(row(console, "kept")).to_have_count(1)


def test_the_network_log_outlasts_the_server(console, site):
    id = site.create(networkPolicy={"defaultAction": "deny"})
    with origin() as host:
        for total, number in ((2, 15), (4, 9)):
            for _ in range(2):
                site.run(id, through_proxy(host.target))
            log = site.home / "server/network-logs" / id
            eventually(lambda n=total, log=log: log.exists() and log.read_text().count("\n") > n)
            console.go("images")
            console.sees("test-busybox")
            site.kill(number)
            site.start()
            console.go(f"sandboxes/{id}/network")
            console.sees(f"{total} verdicts")
    site.http.delete(f"/v1/sandboxes/{id}")
    assert not log.exists()
    console.problems = [text for text in console.problems if "ERR_" not in text]


def test_a_create_that_is_cancelled_leaves_nothing_and_goes_nowhere(console, site):
    page, held = console.page, []
    page.route("**/v1/sandboxes", lambda route: held.append(route))
    console.follow("Sandboxes")
    console.button("New sandbox").first.click()
    console.button("Create").click()
    eventually(lambda: page.evaluate("1") and held)
    confirm(console, "Cancel")
    with page.expect_response(lambda reply: reply.request.method == "DELETE"):
        held[0].continue_()
    page.unroute("**/v1/sandboxes")
    assert sandboxes(site) == {} and page.url.endswith("#/sandboxes")


def test_a_pools_mistakes_are_told_in_words(console):
    page = console.page
    console.follow("Pools")
    console.button("New pool").first.click()
    for fields, said in (
        ({"Name": "My Pool"}, "A pool's name has up to 63 small letters"),
        ({"Name": "ok", "Keep warm": "4", "Most in use": "1"}, "cannot keep 4 warm when at most 1"),
    ):
        for label, value in fields.items():
            page.get_by_label(label).fill(value)
        console.button("Create").click()
        expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(said)


def test_forks_have_names_of_their_own_that_stay_whole_at_1280_pixels(console, site):
    name = "nightly-regression-runner"
    site.create(metadata={"name": name}, timeout=600, image="test-busybox")
    for made in ("fork", "fork-2"):
        console.follow("Sandboxes")
        console.button(f"Fork {name}").click()
        expect(console.page.get_by_role("heading", level=1)).to_have_text(f"{name}-{made}")
    console.follow("Sandboxes")
    assert console.page.viewport_size["width"] == 1280
    expect(titles := console.page.locator("a.title")).to_have_count(3)
    whole = "all => all.map(e => e.scrollWidth <= e.clientWidth && e.offsetHeight < 30)"
    assert titles.evaluate_all(whole) == [True] * 3
    assert console.page.locator(".scroller").evaluate("e => e.scrollWidth <= e.clientWidth")


def test_back_returns_to_the_same_page_of_the_list(console, site):
    for n in range(21):
        site.create(metadata={"name": f"box-{n}"})
    console.follow("Sandboxes")
    console.page.get_by_label("State").select_option("Running")
    console.button("Next").click()
    console.follow("box-0")
    console.sees("Entrypoint")
    console.page.go_back()
    console.sees("Page 2 of 2")
    expect(console.page.get_by_label("State")).to_have_value("Running")


def test_a_swipe_scrolls_the_terminal(browser, site):
    phone = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
    id, console = site.create(), Console(browser, site, **phone)
    console.sign_in(site.key)
    console.go(f"sandboxes/{id}/terminal")
    console.type("seq -f line-%g- 300")
    expect(rows := console.page.locator(".xterm-rows")).to_contain_text("line-300-")
    rows.scroll_into_view_if_needed()
    top, tools = rows.bounding_box()["y"] + 30, console.context.new_cdp_session(console.page)
    for kind, down in (
        ("touchStart", 0),
        *(("touchMove", n) for n in (60, 120, 200)),
        ("touchEnd", 0),
    ):
        points = [{"x": 150, "y": top + down}] * (kind != "touchEnd")
        tools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        time.sleep(0.02)
    expect(rows).not_to_contain_text("line-300-")
    expect(rows).to_contain_text("line-280-")
    console.context.close()
