"""The chat page, in Debian's Chromium, which is driven through its DevTools pipe."""

import base64
import json
import os
import re
import socket
import subprocess

import pytest
from server_support import PATIENCE_S, eventually

pytestmark = pytest.mark.acceptance

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script> &amp; <b>bold</b>'


class Browser:
    def __init__(self, profile):
        self.pipe, theirs = socket.socketpair()
        self.pipe.settimeout(PATIENCE_S)
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--remote-debugging-pipe", f"--user-data-dir={profile}"]
        flags += ["--disable-background-networking", "--no-proxy-server"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        with theirs:  # Chromium reads descriptor 3 and writes 4
            command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&0 </dev/null', "sh", *flags]
            self.process = subprocess.Popen(command, stdin=theirs, stderr=subprocess.DEVNULL)
        self.received = b""
        self.session = {}
        self.num_calls = 0

    def call(self, method, **parameters):
        self.num_calls += 1
        message = {"id": self.num_calls, "method": method, "params": parameters} | self.session
        self.pipe.sendall(json.dumps(message).encode() + b"\0")
        while True:
            while b"\0" not in self.received:
                data = self.pipe.recv(1 << 16)
                assert data, "Chromium stopped, or is missing: run `scripts/install browser`"
                self.received += data
            text, _, self.received = self.received.partition(b"\0")
            if (reply := json.loads(text)).get("id") == self.num_calls:
                assert "result" in reply, reply
                return reply["result"]

    def open(self, url):
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        self.call("Page.navigate", url=url)
        eventually(lambda: self.text("#model") or self.text("#problem"))

    def run(self, script):
        outcome = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in outcome, outcome
        return outcome["result"].get("value")

    def text(self, selector):
        """Of the last element that matches."""
        return self.run(f"[...document.querySelectorAll('{selector}')].at(-1)?.textContent")

    def click(self, name):
        self.run(f"document.getElementById('{name}').click()")

    def type(self, **fields):
        for name, text in fields.items():
            self.run(f"{{ const field = document.getElementById('{name}'); field.focus(); field.select(); }}")
            self.call("Input.insertText", text=str(text))

    def send(self, text):
        self.type(prompt=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter")

    def answer(self):
        eventually(lambda: self.run("document.getElementById('stop').hidden"))
        return self.text(".content")


@pytest.fixture
def browser(tmp_path):
    browser = Browser(tmp_path / "profile")
    yield browser
    browser.pipe.close()
    browser.process.terminate()
    browser.process.wait()


def test_the_page_holds_a_conversation_with_its_key_and_settings(serve, browser):
    server = serve("--api-key=sesame")
    browser.open(server.url)
    assert "API key" in browser.text("#problem")
    settings = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 3, "max_tokens": 30}
    browser.type(key="sesame", system="Be brief.", **settings)
    eventually(lambda: browser.text("#model") == "org/tiny")

    messages = [{"role": "system", "content": "Be brief."}]
    for question in ["Hello", "Go on"]:
        messages.append({"role": "user", "content": question})
        expected = server.client("sesame").chat.completions.create(model="", messages=messages, extra_body=settings)
        messages.append({"role": "assistant", "content": expected.choices[0].message.content})
        browser.send(question)
        assert browser.answer() == messages[-1]["content"]

    browser.send("a" * 9000)
    assert browser.answer() == messages[-1]["content"]
    assert "maximum context length" in browser.text("#problem")
    assert browser.run("document.getElementById('prompt').value") == "a" * 9000
    browser.click("clear")
    assert browser.text("#log") == ""


def test_the_page_streams_shows_its_speed_and_stops(faulty, browser):
    server = faulty()
    browser.open(server.url)
    browser.send("Hi")
    for num_steps, num_tokens in [(2, 2), (3, 5)]:
        server.tell(num_steps)
        eventually(lambda expected=num_tokens: len(browser.text(".content")) == expected)
    assert re.fullmatch(r"5 tokens · \d+\.\d tokens/s", browser.text(".note"))
    browser.click("stop")
    server.wait_for(sequences_open=0)
    assert (len(browser.answer()), browser.text("#problem")) == (5, "")


def test_markup_from_the_model_or_the_user_stays_text(server, browser):
    browser.open(server.url)
    forced = json.dumps({"structured_outputs": {"choice": [MARKUP]}})
    body = f"JSON.stringify({{...JSON.parse(call.body), ...{forced}}})"
    browser.run(f"const send = fetch; fetch = (path, call) => send(path, {{...call, body: {body}}})")
    browser.send(MARKUP)
    assert browser.answer() == browser.text(".user") == MARKUP
    assert browser.run("[document.title, document.querySelectorAll('main :is(img, script, b)').length]") == [
        "Tessera",
        0,
    ]


@pytest.mark.hub
def test_a_real_model_answers_on_the_page(smol, browser):
    """TESSERA_SCREENSHOT=docs/chat.png renews the README's picture."""
    browser.open(smol.url)
    browser.call("Emulation.setDeviceMetricsOverride", width=720, height=410, deviceScaleFactor=1, mobile=False)
    browser.run("document.getElementById('temperature').value = 0")
    for question, word in [("What is the capital of France?", "Paris"), ("Which river flows through Paris?", "Seine")]:
        browser.send(question)
        assert word in browser.answer()
    if path := os.environ.get("TESSERA_SCREENSHOT"):
        with open(path, "wb") as picture:
            picture.write(base64.b64decode(browser.call("Page.captureScreenshot")["data"]))
