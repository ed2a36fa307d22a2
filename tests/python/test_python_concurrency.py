"""Threads, asyncio, Ctrl-C, closing, forking, ranks, and the interpreter's end."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cli_support import edit_config, user

from tessera import LLM, Error

# Such an answer would take hours, so a test that waits for its end fails.
ENDLESS = 1_000_000


@pytest.fixture(scope="module")
def long_letters(letters, tmp_path_factory):
    folder = shutil.copytree(letters, tmp_path_factory.mktemp("long") / "model")
    edit_config(folder, max_position_embeddings=ENDLESS)
    return folder


@pytest.fixture(scope="module")
def endless(long_letters):
    with LLM(long_letters, device="cpu", threads=1) as loaded:
        yield loaded


def until(llm, num_open):
    deadline = time.monotonic() + 60
    while (now := llm.statistics())["num_running"] + now["num_waiting"] != num_open or now["num_used_pages"] < num_open:
        assert time.monotonic() < deadline, now
        time.sleep(0.005)


def run_python(environment, code, *arguments):
    command = [sys.executable, "-c", f"import os, sys, tessera\n{code}", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_threads_get_their_own_answers(llm):
    def work(i):
        whole = llm.generate(f"thread {i}", max_tokens=20)[0].text
        return whole, "".join(chunk.text for chunk in llm.stream(f"thread {i}", max_tokens=20))

    expected = llm.generate([f"thread {i}" for i in range(64)], max_tokens=20)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(64))) == [(result.text, result.text) for result in expected]


def test_ctrl_c_interrupts_a_batch_and_cancels_it(endless):
    def interrupt():
        until(endless, 3)  # which also shows that the batch has given up the GIL
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with none
    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt) as caught:
            endless.generate(["a", "b", "c"])
    finally:
        signal.signal(signal.SIGINT, previous)
    until(endless, 0)
    assert caught.tb is not None  # the frames are still alive
    assert len(endless.generate("a", max_tokens=2)[0].text) == 2


def test_ctrl_c_abandons_a_load(letters, python_environment):
    code = """
import logging, signal, threading, tessera._loading as loading
signal.signal(signal.SIGINT, signal.default_int_handler)
logging.basicConfig(level=logging.INFO)
report = loading.Progress.__call__
def interrupt(self, *progress):
    os.kill(os.getpid(), signal.SIGINT)
    self.abandoned.wait(60)
    report(self, *progress)
loading.Progress.__call__ = interrupt
tessera.LLM(sys.argv[1], device="cpu")
"""
    result = run_python(python_environment, code, letters)
    assert result.returncode == -signal.SIGINT
    assert result.stderr.endswith("KeyboardInterrupt\n") and "Running on" not in result.stderr


def test_leaving_a_stream_cancels_it(endless):
    for _ in endless.stream("a"):
        until(endless, 1)
        break
    until(endless, 0)


def test_closing_ends_the_calls_of_other_threads(long_letters):
    llm = LLM(long_letters, device="cpu", threads=1)
    stream = llm.stream("a")
    next(stream)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(llm.generate, "b")
        until(llm, 2)
        llm.close()
        with pytest.raises(Error, match="cancelled"):
            waiting.result(60)
    with pytest.raises(Error, match="cancelled"):
        list(stream)
    with pytest.raises(Error, match="has been closed"):
        llm.generate("a")
    llm.close()


def test_coroutines_get_their_own_answers_through_one_descriptor(llm):
    prompts = [f"task {i}" for i in range(200)]

    async def streamed(prompt):
        return "".join([chunk.text async for chunk in llm.stream_async(prompt, max_tokens=8)])

    async def main():
        wholes = asyncio.gather(*(llm.generate_async(prompt, max_tokens=8) for prompt in prompts))
        streams = asyncio.gather(*map(streamed, prompts))
        [chat] = await llm.chat_async([user("hi")], max_tokens=8)
        assert len(os.listdir("/proc/self/fd")) < before + 10
        return [result.text for [result] in await wholes], await streams, chat.text

    expected = [result.text for result in llm.generate(prompts, max_tokens=8)]
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(2):
        assert asyncio.run(main()) == (expected, expected, llm.chat([user("hi")], max_tokens=8)[0].text)
    assert len(os.listdir("/proc/self/fd")) <= before


def test_cancelling_a_task_cancels_only_its_requests(endless):
    async def read():
        async for _ in endless.stream_async("c"):
            pass

    async def main():
        tasks = [asyncio.create_task(endless.generate_async(["a", "b"])), asyncio.create_task(read())]
        for task, num_open in zip(tasks, (3, 1), strict=True):
            await asyncio.to_thread(until, endless, num_open)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        with pytest.raises(ValueError, match="top_k"):
            await endless.generate_async("a", top_k=-5)

    asyncio.run(main())
    until(endless, 0)


def test_the_interpreter_ends_cleanly_under_busy_daemon_threads(long_letters, python_environment):
    code = """
import threading
llm = tessera.LLM(sys.argv[1], device="cpu", threads=1)
stream = llm.stream("a")
next(stream)
started = threading.Semaphore(0)
def work():
    started.release()
    llm.generate(["ab " * 300_000] * 20)  # still being tokenized when the interpreter ends
for _ in range(2):
    threading.Thread(target=work, daemon=True).start()
    started.acquire()
class Slow:
    def __del__(self, sleep=__import__("time").sleep):
        sleep(1)
sys.slow = Slow()
"""
    result = run_python(python_environment, code, long_letters)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_forked_child_is_told_to_load_its_own(letters, python_environment):
    code = """
llm = tessera.LLM(sys.argv[1], device="cpu")
if os.fork() == 0:
    try:
        llm.generate("a")
    except tessera.Error as error:
        print(error)
    llm = tessera.LLM(sys.argv[1], device="cpu")
else:
    assert os.wait()[1] == 0
print(len(llm.generate("a", max_tokens=3)[0].text))
"""
    result = run_python(python_environment, code, letters)
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("Make it after the fork.\n3\n3\n")


def test_a_forked_child_cannot_take_its_parents_stream(long_letters, python_environment):
    code = """
import time
stream = tessera.LLM(sys.argv[1], device="cpu", threads=1).stream("a")
next(stream)
if os.fork() == 0:
    time.sleep(0.2)  # for the parent's next news
    try:
        list(stream)
    except tessera.Error as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
print(len([next(stream) for _ in range(50)]))
"""
    result = run_python(python_environment, code, long_letters)
    assert result.stdout.endswith("Read it there.\n50\n"), result.stderr


def test_two_ranks_give_the_answer_of_one(llm, letters, python_environment):
    code = 'print(tessera.LLM(sys.argv[1], device="cpu", threads=1, tp=2).generate("abc", max_tokens=12)[0].text)'
    result = run_python(python_environment, code, letters)
    assert (result.returncode, result.stdout) == (0, llm.generate("abc", max_tokens=12)[0].text + "\n"), result.stderr


def test_the_command_becomes_the_program(python_environment):
    code = f"sys.path.append({str(Path(__file__).parents[2] / 'python')!r}); import _tessera_command as c; c.main()"
    assert run_python(python_environment, code, "--version").stdout.startswith("tessera ")
    assert run_python(python_environment, code, "--no-such-flag").returncode == 2
