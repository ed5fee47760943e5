"""Chromium and Firefox behind one small interface, with real clicks and keys. Neither can resolve a name.

Playwright drives only its own build of Firefox, so the system's is driven by Mozilla's Marionette.
"""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager

from tests.server.servers import PATIENCE_SECONDS, wait_for

PROGRAMS = {
    "chromium": shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome"),
    "firefox": shutil.which("firefox-esr") or shutil.which("firefox"),
}
_FIREFOX_PREFERENCES = {
    "marionette.port": 0,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "app.normandy.enabled": False,
    "browser.newtabpage.enabled": False,
    "browser.preonboarding.enabled": False,
    "browser.startup.page": 0,
    "dom.ipc.processPrelaunch.enabled": False,
    "focusmanager.testmode": True,
    "ui.primaryPointerCapabilities": 6,  # a mouse
    "media.navigator.streams.fake": True,
    "media.navigator.permission.disabled": True,
}
_FORGET = """localStorage.clear(); sessionStorage.clear();
if (arguments[0]) sessionStorage.setItem("whimbrel.key", JSON.stringify({version: 1, value: arguments[0]}));
indexedDB.deleteDatabase("whimbrel");"""
_WATCH = """window.faults = [];
for (const kind of ["error", "unhandledrejection", "securitypolicyviolation"])
  addEventListener(kind, (event) => faults.push(String(event.message ?? event.reason ?? event.violatedDirective)));
window.sent = [];
const ownFetch = window.fetch;
window.fetch = (path, options) => {
  if (path === "v1/chat/completions") sent.push(options.body);
  return ownFetch(path, options);
};"""


class Browser:
    """`run` takes the body of a function, whose arguments are `arguments`. Selectors are CSS."""

    def visit(self, server, key=None):
        """As for the first time."""
        self.go(f"http://127.0.0.1:{server.port}/static/icon.svg")
        self.run(_FORGET, key)
        self.go(f"http://127.0.0.1:{server.port}/")
        self.run(_WATCH)

    def reload(self):
        self.check()
        self.refresh()
        self.run(_WATCH)
        self.shown("#send:enabled")

    def check(self):
        assert self.run("return window.faults") in ([], None)

    def texts(self, selector):
        """Of the elements that are in sight."""
        script = "return [...document.querySelectorAll(arguments[0])].filter((each) => each.checkVisibility())"
        return self.run(script + ".map((each) => each.innerText ?? each.textContent)", selector)

    def shown(self, selector, words=""):
        """Wait for it, and give its text."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := [text for text in self.texts(selector) if words in text]):
            assert time.monotonic() < deadline, (selector, words, self.texts("body"), self.run("return window.faults"))
            time.sleep(0.05)
        return found[-1]

    def value(self, selector):
        return self.run("return document.querySelector(arguments[0]).value", selector)

    def fill(self, selector, text):
        """At once, as a paste does."""
        script = """const field = document.querySelector(arguments[0]);
        field.focus();
        field.value = arguments[1];
        for (const kind of ["input", "change"]) field.dispatchEvent(new Event(kind, {bubbles: true}));"""
        self.run(script, selector, str(text))

    @property
    def last_request(self):
        return json.loads(self.run("return window.sent.at(-1)"))


class Chromium(Browser):
    def __init__(self, page):
        self.page = page
        self.go, self.refresh, self.press = page.goto, page.reload, page.keyboard.press

    def run(self, script, *arguments):
        return self.page.evaluate(f"(given) => (function () {{ {script} }})(...given)", list(arguments))

    def click(self, selector, count=1):
        self.page.locator(selector).first.click(click_count=count, delay=20)

    def type(self, selector, text):
        self.shown(selector)
        self.page.locator(selector).press_sequentially(text)

    def paste(self):
        self.press("Control+v")

    def choose_files(self, *paths):
        self.page.set_input_files("#files", paths)

    def resize(self, width, height):
        self.page.set_viewport_size({"width": width, "height": height})

    def screenshot(self):
        return self.page.screenshot()


class Firefox(Browser):
    def __init__(self, driver):
        self.driver = driver
        self.go, self.refresh = driver.navigate, driver.refresh

    def run(self, script, *arguments):
        return self.driver.execute_script(script, arguments, sandbox=None)

    def press(self, key):
        from marionette_driver.keys import Keys

        code = getattr(Keys, key.upper())
        self.driver.actions.sequence("key", "keyboard").key_down(code).key_up(code).perform()

    def click(self, selector, count=1):
        self.shown(selector)
        target = self.driver.find_element("css selector", selector)
        if count == 1:
            return target.click()
        mouse = self.driver.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        return mouse.click(element=target).pause(20).click().perform()

    def type(self, selector, text):
        self.shown(selector)
        self.driver.find_element("css selector", selector).send_keys(text)

    def paste(self):
        from marionette_driver.keys import Keys

        keyboard = self.driver.actions.sequence("key", "keyboard")
        keyboard.key_down(Keys.CONTROL).key_down("v").key_up("v").key_up(Keys.CONTROL).perform()

    def choose_files(self, *paths):
        self.run("files.hidden = false")  # keys reach nothing that is hidden
        self.type("#files", "\n".join(map(str, paths)))
        self.run("files.hidden = true")

    def resize(self, width, height):
        """A window is never narrower than about 500."""
        self.driver.set_window_rect(width=width, height=height)

    def screenshot(self):
        return self.driver.screenshot(format="binary", full=False)


@contextmanager
def chromium(folder):
    """Its microphone plays speech.wav in `folder`."""
    from playwright.sync_api import sync_playwright

    flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    flags += [f"--use-file-for-fake-audio-capture={folder / 'speech.wav'}%noloop"]
    program = PROGRAMS["chromium"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=flags) as browser:
        page = browser.new_context().new_page()
        page.set_default_timeout(1000 * PATIENCE_SECONDS)
        yield Chromium(page)


@contextmanager
def firefox(folder):
    """Its microphone plays a tone."""
    from marionette_driver.marionette import Marionette

    settings = (f'user_pref("{name}", {json.dumps(value)});\n' for name, value in _FIREFOX_PREFERENCES.items())
    (folder / "user.js").write_text("".join(settings))
    command = [PROGRAMS["firefox"], "--headless", "--marionette", "--no-remote", "--profile", folder]
    environment = os.environ | {"HOME": str(folder), "MOZ_CRASHREPORTER_DISABLE": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            port_file = folder / "MarionetteActivePort"
            port = wait_for(lambda: port_file.exists() and port_file.read_text().strip())
            driver = Marionette(port=int(port), socket_timeout=PATIENCE_SECONDS)
            driver.start_session()
            yield Firefox(driver)
            driver.delete_session()
        finally:
            process.terminate()
