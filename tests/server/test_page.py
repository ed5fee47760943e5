"""The chat page, in Chromium and in Firefox, against real servers. Most use the model that follows a script."""

import json
import re
import time
from contextlib import contextmanager

import pytest
from PIL import Image

from tests.checkpoints import download
from tests.server import browsers
from tests.server.scripted import PROGRAM
from tests.server.servers import launched, serving, wait_for
from tests.speech import RATE, SENTENCES, WHISPER, spoken, wav, with_pauses

ENDED = 'section:last-child .answer[aria-busy="false"]'
TINY = ["--load-format", "dummy", "--max-model-len", 2048, "--threads", 1]
SEND_FILE = """const [type, name, mime] = arguments;
const transfer = new DataTransfer();
transfer.items.add(new File(["bytes"], name, { type: mime }));
const event = Object.assign(new Event(type), { dataTransfer: transfer, clipboardData: transfer });
document.dispatchEvent(event);"""
CATCH_DOWNLOAD = """const ownUrlOf = URL.createObjectURL;
URL.createObjectURL = (blob) => (blob.text().then((text) => (window.downloaded = text)), ownUrlOf(blob));
HTMLAnchorElement.prototype.click = function () { window.downloadName = this.download; };"""


# Firefox is slow to drive, so `make test` has it only where browsers are known to differ.
always_in_both = pytest.mark.parametrize("browser", ["chromium", "firefox"], indirect=True, scope="module")


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def browser(request, tmp_path_factory):
    if browsers.PROGRAMS[request.param] is None:
        pytest.skip(f"needs {request.param}")
    folder = tmp_path_factory.mktemp(request.param)
    with getattr(browsers, request.param)(folder) as made:
        made.folder = folder
        yield made


@pytest.fixture
def tab(browser):
    browser.resize(1100, 800)
    yield browser
    browser.check()
    browser.go("about:blank")


@pytest.fixture
def page(tab, scripted, script):
    script.say("Fine.")
    tab.visit(scripted, key="none")
    tab.shown("#send:enabled")
    return tab


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (40, 30), "red").save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@contextmanager
def held(script):
    script.hold.touch()
    try:
        yield
    finally:
        script.hold.unlink()


def send(page, text):
    page.fill("#text", text)
    page.press("Enter")


def say(page, text):
    """Gives the answer, once it has ended."""
    send(page, text)
    page.shown("section:last-child .user", text)
    return page.shown(ENDED)


def attach(page, *paths):
    page.choose_files(*paths)
    page.shown("#attachments li", paths[-1].name)


def configure(page, **settings):
    page.click("#open-settings")
    for name, value in settings.items():
        page.fill(f"[name={name}]", value)
    page.click("#settings .main")


def contents(page):
    return [message["content"] for message in page.last_request["messages"]]


def test_a_real_model_reads_with_progress_answers_and_hits_its_cache(tab, server):
    tab.visit(server)
    tab.shown("#send:enabled")
    configure(tab, temperature=0, max_tokens=7)
    assert "Paris" in say(tab, "What is the capital of France?")
    assert re.search(r"Cut off.* 7 tokens.*tok/s.* [1-9]\d+ of \d+ prompt tokens cached", say(tab, "Tell a story."))
    send(tab, f"{tab.folder} " + "word " * 7000)
    assert re.fullmatch(r"Reading: [\d,]+ of 7,\d+ tokens", tab.shown(".waiting", "Reading"))
    tab.press("Escape")
    tab.shown(ENDED, "Stopped")
    server.wait_for_load(num_running=0)


@always_in_both
def test_the_key_is_asked_for_once_and_thinking_is_folded(tab, scripted, script):
    script.say("<think>\nLet me see.\n</think>\n\nFine.")
    tab.visit(scripted)
    assert "refused" not in tab.shown("#key")
    tab.press("Escape")
    tab.click("#status button:not([hidden])")
    for key, sign in (("wrong", "#key-refused"), ("none", "#send:enabled")):
        tab.type("#key input", key)
        tab.press("Enter")
        tab.shown(sign)
    tab.reload()
    assert "Let me see" not in say(tab, "Hi")
    tab.click("summary")
    tab.shown("details p", "Let me see.")


def test_a_question_that_was_stopped_early_stays_and_is_sent(page, script, photo):
    attach(page, photo)
    with held(script):
        send(page, "Look.")
        page.click("#stop")
        page.shown(ENDED, "Stopped")
    say(page, "What was it?")
    assert re.search(r"user\n.*<image>.*Look\.\n\nWhat was it\?<end", script.prompts[-1], re.DOTALL)
    assert page.texts(".user") == ["Look.", "What was it?"]


def test_a_refusal_names_the_file_and_loses_nothing(page, photo, tmp_path):
    (tmp_path / "cut.png").write_bytes(photo.read_bytes()[:60])
    (tmp_path / "blob.bin").write_bytes(b"PK\3\4" + bytes(range(256)))
    attach(page, photo, tmp_path / "cut.png", tmp_path / "blob.bin")
    for name in ("blob.bin", "cut.png"):
        send(page, "What are these?")
        assert page.shown("#notice", name).startswith(f"{name}: ")
        assert (page.value("#text"), page.texts(".user")) == ("What are these?", [])
        page.click(f'[aria-label="Remove {name}"]')
    send(page, "word " * 3000)
    page.shown("#notice", "Shorten the prompt")
    assert page.value("#text") == "word " * 3000
    say(page, "And this?")
    assert [part["type"] for part in contents(page)[0]] == ["image_url", "text"]


def test_text_files_and_pdfs_are_read_and_other_media_refused(page, script, tmp_path):
    (tmp_path / "code.ts").write_text("let bird = 'whimbrel';")
    Image.new("RGB", (40, 30)).save(tmp_path / "scan.pdf")
    attach(page, tmp_path / "code.ts", tmp_path / "scan.pdf")
    page.run(SEND_FILE, "drop", "dropped.txt", "text/plain")
    page.shown("#attachments li", "dropped.txt")
    page.run(SEND_FILE, "paste", "song.mp3", "audio/mpeg")
    page.shown("#notice", "song.mp3 cannot be sent: tiny takes no audio")
    say(page, "Sum up.")
    assert re.search(r"code\.ts.*whimbrel.*scan\.pdf.*<image>.*dropped\.txt.*bytes", script.prompts[-1], re.DOTALL)


def test_a_double_click_sends_once_and_stops_nothing(page, script):
    page.fill("#text", "Hi")
    with held(script):
        page.click("#send", count=2)
        page.shown("#stop")
    assert "Stopped" not in page.shown(ENDED, "Fine.")
    assert len(script.prompts) == 1


def test_an_edit_or_a_retry_keeps_the_old_version(page, script):
    say(page, "One")
    say(page, "Two")
    page.fill("#text", "A draft")
    page.click("section:first-child .edit")
    assert page.value("#text") == "One"
    say(page, "Uno")
    assert (contents(page), page.texts(".user"), page.value("#text")) == (["Uno"], ["Uno"], "A draft")
    script.say("Better.")
    page.click(".retry")
    assert "3 / 3" in page.shown(ENDED, "Better.")
    for _ in range(2):
        page.click('[aria-label="Earlier version"]')
    say(page, "Three")
    assert contents(page) == ["One", "Fine.", "Two", "Fine.", "Three"]


@always_in_both
def test_conversations_survive_a_reload_and_can_be_renamed_exported_and_deleted(page, script, photo):
    configure(page, system="Be brief.", seed=7)
    attach(page, photo)
    say(page, "First")
    page.click("#new")
    configure(page, seed=8)
    attach(page, photo)
    with held(script):
        send(page, "Second")
        page.shown("#stop")
        page.fill("#text", "A draft")
        page.reload()
    page.shown(ENDED)
    assert page.texts(".user") == ["Second"]
    assert (page.texts("#list .open"), page.value("#text")) == (["Second", "First"], "A draft")
    page.click("#list li:last-child .open")
    wait_for(lambda: page.run("return document.querySelector('.user img').naturalWidth") == 40)
    say(page, "More")
    system, question, *_ = contents(page)
    assert (system, question[0]["type"], page.last_request["seed"]) == ("Be brief.", "image_url", 7)

    page.run(CATCH_DOWNLOAD)
    page.click("#list li:first-child .manage")
    page.fill("[name=title]", "<b>Red</b>")
    page.click("#export-json")
    exported = json.loads(wait_for(lambda: page.run("return window.downloaded")))
    assert (exported["version"], exported["messages"][:-1]) == (1, page.last_request["messages"])
    page.click("#export-markdown")
    wait_for(lambda: "Attached: photo.png\n\nFirst\n\n## tiny\n\nFine." in page.run("return window.downloaded"))
    page.click("#manage .main")
    page.click("#list li:last-child .manage")
    page.click("#delete")
    page.click("#delete-for-good")
    wait_for(lambda: len(page.texts("#list .open")) == 1)
    page.reload()
    assert page.texts("#list .open") == ["<b>Red</b>"]


def test_two_tabs_follow_each_other(browser, page, scripted):
    if not isinstance(browser, browsers.Chromium):
        pytest.skip("one tab in Firefox")
    say(page, "One")
    with browser.page.context.new_page() as second:
        other = browsers.Chromium(second)
        other.go(f"http://127.0.0.1:{scripted.port}/")
        other.type("#key input", "none")
        other.press("Enter")
        other.click("#list .open")
        other.shown("#send:enabled")
        say(other, "Two")
        page.shown(".user", "Two")
    assert page.texts("#list .open") == ["One"]


@pytest.mark.parametrize(("name", "typed"), [("max_tokens", "0"), ("temperature", "1e"), ("seed", "9" * 23)])
def test_a_wrong_setting_is_refused_in_the_dialog(page, name, typed):
    page.click("#open-settings")
    page.type(f"[name={name}]", typed)
    page.press("Enter")
    page.press("Escape")
    page.shown(f"#settings[open] [name={name}]:invalid")
    page.run("document.querySelector('#settings').close()")
    say(page, "Hi")
    assert name not in page.last_request


def test_the_page_shows_what_is_true_as_servers_come_and_go(tab, script):
    script.say("Fine.")
    with serving(script.folder, *TINY, "--served-model-name", "first", program=PROGRAM) as first:
        tab.visit(first)
        tab.shown("#send:enabled")
        say(tab, "Hi")
        tab.click('a[href="#workers"]')
        tab.shown("#workers section", "ready")
    tab.shown("#status", "cannot be reached")
    assert (tab.texts("#workers section"), tab.value("#model")) == ([], "")
    tab.click('a[href="#chat"]')
    tab.click(".retry")
    tab.shown("#notice", "cannot be reached")
    assert tab.texts(".answer > .content") == ["Fine."]

    other = script.folder.with_name(f"{tab.folder.name}-other")
    other.symlink_to(script.folder)
    with launched(script.folder, other, *TINY, "--port", first.port, program=PROGRAM):
        tab.shown("#send:enabled")
        assert tab.texts("#status") == []
        assert tab.run("return [...model.options].map(({ value }) => value)") == [str(script.folder), str(other)]
        tab.fill("#model", other)
        say(tab, "Again")
        assert tab.last_request["model"] == str(other)
        assert tab.texts(".facts")[0].endswith(" · first")


@always_in_both
def test_an_answer_is_rendered_and_stays_text(page, script, scripted):
    address = f"http://127.0.0.1:{scripted.port}/static/unwanted.png"
    markup = f"<img src={address} onerror=alert(1)> <b>bold</b> ![picture]({address}) [link](javascript:alert(1))"
    script.say(f"__a__ \\(\\frac12\\)\n\n|h|\n|-:|\n|v|\n\n{markup}\n\n```python\nif a < b:\n    pass\n```")
    assert "<b>bold</b>" in say(page, markup)
    assert page.texts("#turns :is(img, b, [href^=javascript])") == []
    assert (page.texts(".content strong"), page.texts("pre .k")) == (["a"], ["if", "pass"])
    assert page.run("return getComputedStyle(document.querySelector('td')).textAlign") == "right"
    above, below = page.run("return [...document.querySelectorAll('mn')].map((n) => n.getBoundingClientRect().y)")
    assert above < below
    loaded = page.run("return performance.getEntriesByType('resource').map(({ name }) => name)")
    assert all(url.startswith(f"http://127.0.0.1:{scripted.port}/") and "unwanted" not in url for url in loaded)
    page.click(".code .copy")
    page.shown(".code .copy", "Copied")
    page.click("#text")
    page.paste()
    assert page.value("#text") == "if a < b:\n    pass"


def test_a_growing_answer_is_rendered_as_a_whole_one_would_be(page):
    text = "# T\n\na\n\n1. b\n\n2. c\n\nd\n-\n\n|h|\n|-|\n|v|\n\n```c\nint a;\n\n\nint b;\n```\ne\n\\[\nx\n\\]\nf"
    script = """const text = arguments[0];
    const { Rendered } = await import("./static/rendered.js");
    const [growing, whole] = [new Rendered(), new Rendered()];
    for (let end = 0; end < text.length + 7; end += 7) await growing.show(text.slice(0, end), false);
    await whole.show(text, true);
    window.compared = [growing.view.outerHTML, whole.view.outerHTML];"""
    page.run(f"(async () => {{ {script} }})()", text)
    growing, whole = wait_for(lambda: page.run("return window.compared"))
    assert (growing, "<math" in whole) == (whole, True)


def test_speech_is_dictated_into_the_box(tab, smollm2):
    (tab.folder / "speech.wav").write_bytes(wav(with_pauses([SENTENCES[5]], 1)))
    with serving(smollm2, download(WHISPER), "--threads", 1) as server:
        tab.visit(server)
        tab.shown("#dictate")
        assert tab.run("return model.options.length") == 1
        tab.fill("#text", "Note:")
        tab.click("#dictate")
        tab.shown("#dictate", "End dictation")
        time.sleep(len(spoken(SENTENCES[5])) / RATE + 1)
        tab.click("#dictate")
        wait_for(lambda: "POST /v1/audio/transcriptions" in server.log)
        tab.shown("#dictate:enabled", "Dictate")
        assert "POST /v1/audio/transcriptions 200" in server.log
    if isinstance(tab, browsers.Chromium):  # Firefox hears only a tone
        assert re.match(r"Note: .*coffee", tab.value("#text"))


def test_the_page_fits_a_phone_in_the_dark(page, script):
    page.resize(340, 640)
    configure(page, theme="dark")
    script.say(f"{'w' * 200}\n```\n{'c' * 200}\n```\n$${'x+' * 80}1$$")
    say(page, "u" * 200)
    for selector in ("html", "#scroller"):
        assert page.run(
            "const it = document.querySelector(arguments[0]); return it.scrollWidth <= it.clientWidth", selector
        )
    assert max(map(int, re.findall(r"\d+", page.run("return getComputedStyle(document.body).backgroundColor")))) < 64
    page.click("#toggle-list")
    page.click("#new")
    page.shown("#welcome", "an image, a PDF, or a text file")


def test_adapters_have_scales(page):
    page.run("""const ownFetch = window.fetch;
    const adapters = [{ id: 0, scale: 1, path: "/a/pirate" }, { id: 1, scale: 0.25, path: "/a/poet" }];
    window.fetch = (path, options) => path.startsWith("lora-adapters") ? Promise.resolve(Response.json(adapters))
      : ownFetch(path, options);""")
    page.click("#open-settings")
    page.shown("#adapters", "pirate")
    page.type("[data-path='/a/pirate']", "0.5")
    page.press("Enter")
    send(page, "Hi")
    page.shown("#notice")  # this server has no such adapters
    assert page.last_request["lora"] == [{"id": 0, "scale": 0.5}, {"id": 1, "scale": 0.25}]


def test_the_workers_view_follows_the_load(tab, server):
    tab.visit(server)
    tab.click('a[href="#workers"]')
    tab.shown("#workers section", "Running\n0")
    with server.send_only(prompt="Once", max_tokens=8000, ignore_eos=True):
        wait_for(lambda: re.search(r"Running\n1.*Throughput\n[1-9]\d* tok/s", tab.shown("#workers"), re.DOTALL))
    tab.shown("#workers section", "Running\n0")
