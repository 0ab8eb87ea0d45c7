"""The console's other views, in Chromium. `scripts/test slow console` runs these."""

import base64

from playwright.sync_api import expect

from tests.api.console.rig import MARKUP, Console, row, sandboxes
from tests.support import eventually

PIXEL = "R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="


def test_no_wider_rule_is_offered_than_the_host_that_was_blocked(console):
    def rule(host, **more):
        event = {"host": host, "port": None, "allowed": False, "reason": "default"} | more
        code = "async e => (await import('./console/network.js')).ruleFor(e)"
        return unguarded.evaluate(code, event)

    context = console.context.browser.new_context(bypass_csp=True)  # The import has no nonce.
    (unguarded := context.new_page()).goto(f"{console.server.url}/console")
    assert [rule("a.test"), rule("a.test", port=443)] == ["a.test", "a.test:443"]
    assert rule("2001:db8::1", port=80) == "[2001:db8::1]:80"
    for host in ("*.test", "*", "192.0.2.0/24", "http://a.test", "a.test b.test", MARKUP, ""):
        assert rule(host) is None
    assert rule("a.test", reason="name_mismatch") is rule("a.test", allowed=True) is None
    context.close()


def test_files_are_browsed_uploaded_downloaded_and_compared(console, site):
    page, id = console.page, site.create(image="test-busybox")
    site.run(id, f"mkdir /tmp/real; ln -s real /tmp/link; echo {PIXEL} | base64 -d > /tmp/a.gif")
    console.go(f"sandboxes/{id}/files/tmp")
    console.follow("a.gif")
    expect(page.get_by_role("img", name="a.gif")).to_have_js_property("naturalWidth", 1)
    console.follow("tmp")
    console.follow("link")
    console.sees("This folder is empty")

    def upload(name, content):
        given = {"name": name, "mimeType": "text/plain", "buffer": content}
        page.locator("input[type=file]").set_input_files(given)

    name, data = "é #1 50%?.bin", bytes(range(256)) * 4
    upload(name, data)
    console.follow(name)
    console.sees("This is a binary file")
    with page.expect_download() as download:
        console.button("Download").click()
    assert download.value.path().read_bytes() == data
    assert base64.b64decode(site.run(id, "base64 /tmp/real/*.bin")) == data

    site.run(id, r"printf 'one\r\ntwo\r\n' > /tmp/real/notes")
    console.button("Snapshot").click()
    page.get_by_label("Name").fill("before")
    console.button("Take snapshot").click()
    console.sees("Snapshot taken")
    console.follow("link")
    expect(row(console, "notes")).to_be_visible()
    upload("notes", b"one\r\n-- three\r\n")
    console.button("Replace").click()
    eventually(lambda: "three" in site.run(id, "cat /tmp/real/notes"))
    console.follow("Changes")
    page.get_by_label("Compare with").select_option(label="Since before")
    console.sees("1 change")
    expect(page.locator(".diff .removed")).to_have_text("2\u2212two␍")
    expect(page.locator(".diff .added")).to_have_text("2+-- three␍")

    console.follow("Snapshots")
    console.button(f"Roll {id[:12]} back to before").click()
    page.get_by_role("dialog").get_by_role("button", name="Roll back").click()
    console.sees("Rolled back to before")
    assert site.run(id, "cat /tmp/real/notes") == "one\ntwo"
    console.button("Delete before").click()
    console.button("Delete").click()
    console.sees("No snapshots yet")


def test_pause_fork_and_kill_by_keyboard_alone(console, site):
    page, id = console.page, site.create(metadata={"name": "parent"})
    site.run(id, "echo inherited > note")
    focused = page.locator(":focus")

    def press(name):
        expect(
            page.get_by_text(name, exact=True).or_(page.get_by_label(name)).first
        ).to_be_visible()
        for _ in range(40):
            if name == page.evaluate("(e => e.ariaLabel ?? e.innerText)(document.activeElement)"):
                return page.keyboard.press("Enter")
            page.keyboard.press("Tab")
        raise AssertionError(f"Tab never reaches {name}")

    console.go("sandboxes")
    press("Pause parent")
    expect(focused).to_have_accessible_name("Resume parent")
    assert site.status(id)["state"] == "Paused"
    press("parent")
    press("Terminal")
    console.sees("The sandbox is paused")
    site.http.post(f"/v1/sandboxes/{id}/resume")  # The page notices by itself.
    console.sees("Connected")
    expect(focused).to_have_accessible_name("Terminal input")
    page.keyboard.press("Control+,")
    expect(focused).to_have_text("New shell")
    for _ in range(12):
        page.keyboard.press("Shift+Tab")
    press("Fork")
    expect(page.get_by_role("heading", level=1)).to_have_text("parent-fork")
    assert site.run(sandboxes(site)["parent-fork"]["id"], "cat note") == "inherited"
    press("Kill")
    expect(focused).to_have_text("Cancel")
    page.keyboard.press("Escape")
    assert len(sandboxes(site)) == 2
    press("Kill")
    expect(focused).to_have_text("Cancel")
    press("Kill")
    console.sees("Terminated: it was killed")
    assert list(sandboxes(site)) == ["parent"]


def test_a_pool_is_made_from_an_image_used_and_resized(console, site):
    page = console.page
    console.follow("Images")
    expect(row(console, "test-busybox")).to_contain_text("linux/")
    console.follow("Pools")
    console.button("New pool").first.click()
    page.get_by_label("Name").fill("small")
    page.get_by_label("Start from").select_option("image:test-busybox:latest")
    page.get_by_label("Keep warm").fill("1")
    console.button("Create").click()
    page.get_by_role("button", name="Resize small").click()
    page.get_by_label("Most in use").fill("7")
    console.button("Save").click()
    expect(row(console, "small")).to_contain_text("0 of 7")
    console.button("Start a sandbox from small").click()
    console.button("Create").click()
    console.sees("pool small")
    assert "BusyBox" in site.run(sandboxes(site)[None]["id"], "busybox")


def test_keys_empty_states_and_a_server_out_of_reach_on_a_phone(browser, site):
    id = site.create(metadata={"name": "anns-" + "x" * 200})
    console = Console(browser, site, viewport={"width": 360, "height": 700}, color_scheme="dark")
    page = console.page
    page.get_by_label("API key").fill("wrong")
    console.button("Sign in").click()
    expect(page.get_by_role("alert")).to_contain_text("key")
    console.sign_in(" bob-secret-key ")
    console.sees("No sandboxes yet")
    console.go(f"sandboxes/{id}/files")
    console.sees("There is no such sandbox")
    console.go("%")
    console.sees("There is no such page")

    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    console.button("Switch between light and dark").click()
    expect(page.locator("html")).to_have_css("color-scheme", "light")
    console.button("Sign out").click()
    assert page.evaluate("sessionStorage.length") == 0
    console.sign_in(site.key)
    for place, text in (("", "anns-"), (id, "Entrypoint"), (f"{id}/network", "Policy")):
        console.go(f"sandboxes/{place}")
        console.sees(text)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert console.problems == []

    console.context.set_offline(True)
    console.sees("The server cannot be reached. Trying again")
    console.go("pools")
    console.sees("This could not be loaded")
    console.context.set_offline(False)
    console.sees("No pools yet")
    page.evaluate("sessionStorage.setItem('pinfold.key', 'withdrawn')")
    console.go("snapshots")
    console.sees("The server no longer accepts that key")
    console.context.close()


def test_a_terminal_survives_a_flood_a_restart_and_a_second_window(console, site):
    page, id = console.page, site.create()
    console.go(f"sandboxes/{id}/terminal")
    console.type("kept=7; yes $(seq -s '' 40) | head -c 12000000; echo; echo flood-$kept")
    console.sees("flood-7")
    console.type(r"printf '\033[6n'; read -rsd R; clear; echo asked-$kept")
    console.sees("asked-7")
    page.reload()  # The scrollback asks for the cursor again, and that must get no answer.
    console.sees("asked-7")
    console.type("echo clean-$kept")
    console.sees("clean-7")

    with page.expect_popup() as opened:  # As "Duplicate tab" does, it copies the tab's storage.
        page.evaluate("void open(location.href)")
    expect(opened.value.locator(".xterm-rows")).to_contain_text("clean-7")
    console.sees("This shell is open in another window")
    opened.value.close()
    console.button("Reconnect").click()
    console.sees("Connected")
    assert console.problems == []

    site.kill()
    console.sees("Reconnecting")
    site.start()
    console.type("echo back-$kept")
    console.sees("back-7")
    console.problems = [text for text in console.problems if "ERR_" not in text]


def test_a_long_list_is_paged_and_filtered(console, site):
    ids = [site.create(metadata={"name": f"box-{n}"}) for n in range(21)]
    site.http.post(f"/v1/sandboxes/{ids[5]}/pause")
    console.go("sandboxes")
    console.sees("Page 1 of 2, 21 in all")
    console.button("Next").click()
    expect(console.page.locator("tbody a")).to_have_text(["box-0"])
    site.http.delete(f"/v1/sandboxes/{ids[0]}")
    expect(console.page.locator("tbody a")).to_have_count(20)
    console.page.get_by_label("State").select_option("Paused")
    expect(console.page.locator("tbody a")).to_have_text(["box-5"])
