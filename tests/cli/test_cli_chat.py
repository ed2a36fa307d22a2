"""`chat`, on a terminal and through a pipe."""

import fcntl
import os
import re
import select
import signal
import termios
import time
from pathlib import Path

import pytest
from cli_support import edit_config, from_windows, json_lines, user

CTRL_A, CTRL_C, CTRL_D, BACKSPACE, UP = b"\x01", b"\x03", b"\x04", b"\x7f", b"\x1b[A"


class Terminal:
    """Runs `chat` with a terminal for its keys and notes, and a pipe for its answers."""

    def __init__(self, cli, *arguments):
        self.keyboard, self.device = os.openpty()
        self.process = cli.start(
            "chat",
            *arguments,
            stdin=self.device,
            stderr=self.device,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def __enter__(self):
        self.opening = self.wait_for_prompt()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        os.close(self.keyboard)
        os.close(self.device)

    def read_until(self, descriptor, pattern):
        text = b""
        while not re.search(pattern, text):
            assert select.select([descriptor], [], [], 60)[0], text
            more = os.read(descriptor, 65536)
            assert more, text
            text += more
        return text

    def wait_for_prompt(self):
        shown = self.read_until(self.keyboard, rb"\n> $")
        # The editor prints its prompt just before it takes over the keyboard.
        while termios.tcgetattr(self.device)[3] & termios.ICANON:
            time.sleep(0.001)
        return shown.decode()

    def press(self, keys):
        os.write(self.keyboard, keys)

    def type(self, text):
        """Returns once the editor has shown the text and is asleep, waiting for more."""
        self.press(text)
        self.read_until(self.keyboard, text)
        while ") S " not in Path(f"/proc/{self.process.pid}/stat").read_text():
            time.sleep(0.001)

    def answer(self, pattern=rb"\n$"):
        return self.read_until(self.process.stdout.fileno(), pattern)

    def ask(self, keys):
        self.press(keys + b"\r")
        answer = self.answer()
        self.wait_for_prompt()
        return answer


def expected(cli, model, *messages):
    response = cli.json("batch", model, "-", stdin=json_lines([{"messages": messages, "max_tokens": 16}]))[0]
    return response["choices"][0]["message"]["content"].encode() + b"\n"


def assistant(answer):
    return {"role": "assistant", "content": answer.decode().removesuffix("\n")}


def test_lines_can_be_edited_and_recalled_and_ctrl_d_ends(cli, tiny):
    first = expected(cli, tiny, user("café 🦙"))
    with Terminal(cli, tiny, "--max-tokens", 16) as terminal:
        assert re.search(r"Loading weights +\[#{20}\] 100%", terminal.opening)
        assert terminal.ask("afé 🦙é".encode() + BACKSPACE + CTRL_A + b"c") == first
        assert terminal.ask(UP) == expected(cli, tiny, user("café 🦙"), assistant(first), user("café 🦙"))
        terminal.press(CTRL_D)
        assert terminal.process.wait(60) == 0
        assert termios.tcgetattr(terminal.device)[3] & termios.ECHO


def test_ctrl_c_discards_a_half_typed_line(cli, tiny):
    with Terminal(cli, tiny, "--max-tokens", 16) as terminal:
        terminal.type(b"never mind")
        terminal.press(CTRL_C)
        terminal.wait_for_prompt()
        assert terminal.ask(b"hi") == expected(cli, tiny, user("hi"))


@pytest.mark.parametrize("event", [signal.SIGWINCH, signal.SIGCONT])
def test_resizing_or_resuming_keeps_a_half_typed_line(cli, tiny, event):
    with Terminal(cli, tiny, "--max-tokens", 16) as terminal:
        terminal.type(b"hel")
        terminal.process.send_signal(event)
        assert terminal.ask(b"lo") == expected(cli, tiny, user("hello"))


def test_ctrl_c_stops_the_answer_and_not_the_program(cli, editable):
    edit_config(editable, max_position_embeddings=200_000)
    with Terminal(cli, editable) as terminal:
        for _ in range(2):
            terminal.type(b"hi")
            terminal.press(b"\r")
            terminal.answer(rb"[a-z]")
            terminal.press(CTRL_C)
            assert len(terminal.answer()) < 50_000
            terminal.read_until(terminal.keyboard, rb"> $")
        assert terminal.process.poll() is None


def test_a_full_context_is_explained_and_can_be_cleared(cli, tiny):
    with Terminal(cli, tiny, "--max-tokens", 16, "--max-context", 64) as terminal:
        first = terminal.ask(b"a long first message")
        terminal.press(b"and a second\r")
        shown = terminal.wait_for_prompt()
        assert "error: " in shown and "64" in shown and "/clear" in shown
        terminal.press(b"/clear\r")
        terminal.wait_for_prompt()
        assert terminal.ask(b"a long first message") == first


@pytest.mark.parametrize("piped", [b"one\ntwo\n/clear\none", from_windows(b"\none\n\ntwo\n/clear\none\n")])
def test_piped_lines_are_turns_after_the_system_message(cli, tiny, piped):
    system = {"role": "system", "content": "Be brief."}
    first = expected(cli, tiny, system, user("one"))
    second = expected(cli, tiny, system, user("one"), assistant(first), user("two"))
    assert cli("chat", tiny, "--max-tokens", 16, "--system", "Be brief.", stdin=piped).stdout == first + second + first
