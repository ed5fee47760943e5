"""The chat page, in a real Chromium. Where a test needs certain words from the model, it supplies the stream."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.servers import PATIENCE_SECONDS

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
CAPITAL = "What is the capital of France?"
SEND_FILE = """([type, name, mime]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File(["bytes"], name, { type: mime }));
  const [Kind, key] = type === "drop" ? [DragEvent, "dataTransfer"] : [ClipboardEvent, "clipboardData"];
  document.dispatchEvent(new Kind(type, { [key]: transfer }));
}"""

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=1000 * PATIENCE_SECONDS)
    offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=offline) as made:
        yield made


@pytest.fixture
def page(browser):
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(1000 * PATIENCE_SECONDS)
        made = context.new_page()
        made.on("pageerror", faults.append)
        made.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        yield made
    assert faults == []


def visit(page, server, **settings):
    page.goto(f"http://127.0.0.1:{server.port}/")
    configure(page, **settings)


def configure(page, **settings):
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_role("button", name="Settings").click()
    for label, value in {"Temperature": 0, **settings}.items():
        page.get_by_label(label.replace("_", " ")).fill(str(value))
    page.get_by_role("button", name="Done").click()


def say(page, text):
    """Gives the body of the request, and the answer."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/v1/chat/completions") as request:
        page.keyboard.press("Enter")
    return request.value.post_data_json, page.locator(".answer").last


def finished(answer):
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer


def script(page, text):
    events = [json.dumps({"choices": [{"delta": {"content": character}}]}) for character in text]
    stream = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=stream))


def test_a_picture_gets_an_answer_and_the_next_turn_hits_the_cache(page, vision, cat_photo):
    visit(page, vision, Max_tokens=8)
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach").click()
    chooser.value.set_files(cat_photo)
    _, answer = say(page, "What animal is this?")
    expect(finished(answer)).to_contain_text("cat", ignore_case=True)
    assert page.locator(".user img").evaluate("image => image.naturalWidth") > 0
    body, answer = say(page, "What colour are its eyes?")
    assert [message["role"] for message in body["messages"]] == ["user", "assistant", "user"]
    assert re.search(r"tok/s.* [1-9]\d+ of \d+ prompt tokens cached", finished(answer).inner_text())


def test_an_answer_can_be_stopped_and_retried(page, server):
    visit(page, server)
    page.route(
        "**/v1/chat/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True}),
    )
    _, answer = say(page, "Write a very long story about a bird.")
    expect(answer.locator(".content")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(answer).to_contain_text("Stopped")
    server.wait_for_load(num_running=0)
    configure(page, Max_tokens=3)
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".answer")).to_contain_text("Cut off at the token limit · 3 tokens")


def test_a_refusal_is_shown_and_spoils_no_later_message(page, server):
    visit(page, server)
    expect(say(page, "word " * 9000)[1].get_by_role("alert")).to_contain_text("Shorten the prompt")
    expect(say(page, CAPITAL)[1]).to_contain_text("Paris")


def test_the_key_is_asked_for_and_thinking_is_folded(page, thinker):
    page.goto(f"http://127.0.0.1:{thinker.port}/")
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("That key was refused")).to_be_visible()
    page.get_by_label("API key").fill(thinker.client.api_key)
    page.keyboard.press("Enter")
    configure(page, Max_tokens=7)
    thought = finished(say(page, CAPITAL)[1]).locator("details p")
    expect(thought).to_be_hidden()
    page.locator("summary").press("Enter")
    expect(thought).to_be_visible()
    expect(thought).to_contain_text("France")


def test_markdown_is_rendered(page, server):
    visit(page, server)
    script(page, "# T\n**a *b*** `c*d*` x_y_z\n\n3. one\n   - two\n4. [l](mailto:)\n> q\n\n|h|\n|-|\n|v|\n```py\n**e**")
    answer = finished(say(page, "Hi")[1])
    wanted = {"h2": "T", "strong > em": "b", "p > code": "c*d*", "ol[start='3'] > li > ul > li": "two", "li a": "l"}
    wanted |= {"blockquote": "q", "th": "h", "td": "v", "pre > code": "**e**", "h2 + p": "a b c*d* x_y_z"}
    assert {selector: answer.locator(selector).text_content() for selector in wanted} == wanted


def test_text_never_becomes_html_and_loads_nothing(page, server):
    address = f"http://127.0.0.1:{server.port}/static/unwanted.png"
    text = f"<img src={address} onerror=alert(1)> <b>bold</b> ![picture]({address}) [link](javascript:alert(1))"
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    visit(page, server)
    script(page, text)
    assert "<b>bold</b>" in finished(say(page, text)[1]).inner_text()
    assert page.locator(".user").inner_text() == text
    assert page.locator("#turns :is(img, b, [href^=javascript])").count() == 0
    assert all(url.startswith(f"http://127.0.0.1:{server.port}/") and "unwanted" not in url for url in requests)


def test_files_are_dropped_or_pasted_if_the_model_takes_them_and_adapters_have_scales(page, server):
    props = server.http.get("/props").json() | {"modalities": ["text", "audio", "video"]}
    page.route("**/props", lambda route: route.fulfill(json=props))
    page.route("**/lora-adapters", lambda route: route.fulfill(json=[{"id": 0, "scale": 1, "path": "/a/pirate"}]))
    visit(page, server, pirate=0.5, System_prompt="Be brief.")
    script(page, "Aye")
    for event in (["drop", "a.wav", "audio/wav"], ["paste", "b.mkv", ""], ["drop", "c.mp3", "audio/mpeg"]):
        page.evaluate(SEND_FILE, event)
    page.evaluate(SEND_FILE, ["paste", "d.png", "image/png"])
    expect(page.locator("#notice")).to_contain_text("d.png cannot be sent")
    page.get_by_label("Remove c.mp3").click()
    body, _ = say(page, "Hi")
    system, question = body["messages"]
    assert [part["type"] for part in question["content"]] == ["audio_url", "video_url", "text"]
    assert (system["content"], body["lora"]) == ("Be brief.", [{"id": 0, "scale": 0.5}])


def test_the_workers_view_follows_the_load(page, server):
    visit(page, server)
    page.get_by_role("link", name="Workers").click()
    card = page.locator("#workers section")
    expect(card).to_contain_text("Worker 0readyRunning0")
    with server.send_only(prompt="Once", max_tokens=8000, ignore_eos=True):
        expect(card).to_contain_text(re.compile(r"Running1.*Throughput[1-9]\d* tok/s"))
    expect(card).to_contain_text("Running0")


def test_the_page_fits_a_phone_in_the_dark(page, server):
    page.set_viewport_size({"width": 340, "height": 640})
    page.emulate_media(color_scheme="dark")
    visit(page, server)
    script(page, f"{'w' * 200}\n```\n{'c' * 200}\n```")
    finished(say(page, "u" * 200)[1])
    for selector in ("html", "#scroller"):
        assert page.locator(selector).evaluate("each => each.scrollWidth <= each.clientWidth")
    shade = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", shade))) < 64
