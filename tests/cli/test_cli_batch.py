"""`batch`: order, isolation of bad requests, bounded memory, and resuming."""

import json
import re
import resource
import threading
import time
from pathlib import Path

import pytest
from cli_support import CONTEXT, VOCABULARY, from_windows, json_lines, only_error, user


def make_requests(count):
    """Of uneven lengths, so that they finish out of order."""
    return [
        {"custom_id": f"r{i}", "max_tokens": 1 + i * 7 % 40, "temperature": i % 2, "seed": i}
        | ({"prompt": f"text {i}"} if i % 3 else {"messages": [user(f"chat {i}")]})
        for i in range(count)
    ]


def outcomes(output):
    """What is left of each response without what depends on when it ran."""
    responses = [json.loads(line) for line in output.splitlines()]
    for response in responses:
        if "error" not in response:
            del response["id"], response["created"], response["usage"]["prompt_tokens_details"]
    return responses


@pytest.fixture
def files(tmp_path):
    return tmp_path / "requests.jsonl", tmp_path / "responses.jsonl"


def test_responses_come_in_order_and_equal_those_of_one_at_a_time(cli, tiny):
    requests = make_requests(150)
    together = outcomes(cli("batch", tiny, "-", "--max-batch", 4, stdin=json_lines(requests)).stdout)
    assert [each["custom_id"] for each in together] == [each["custom_id"] for each in requests]
    assert all(each["prompt_token_ids"] and each["choices"][0]["token_ids"] for each in together)
    assert together == outcomes(cli("batch", tiny, "-", "--max-batch", 1, stdin=json_lines(requests)).stdout)


def test_a_pipe_gets_each_response_before_it_sends_the_next_request(cli, tiny):
    process = cli.start("batch", tiny, "-", bufsize=0)
    watchdog = threading.Timer(60, process.kill)
    watchdog.start()
    try:
        for request in make_requests(3):
            process.stdin.write(json_lines([request]))
            assert json.loads(process.stdout.readline())["custom_id"] == request["custom_id"]
        # Its input is still open when its reader goes away.
        process.stdout.close()
        process.stdin.write(json_lines(make_requests(1)))
        assert process.wait() == 1
    finally:
        watchdog.cancel()
        process.kill()


def test_a_file_from_windows_or_with_blank_lines_works_as_a_clean_one(cli, tiny):
    clean = json_lines(make_requests(4))
    expected = outcomes(cli("batch", tiny, "-", stdin=clean).stdout)
    for text in [from_windows(clean), clean.rstrip(), from_windows(b"\n" + clean.replace(b"\n", b"\n \t\n\n"))]:
        assert outcomes(cli("batch", tiny, "-", stdin=text).stdout) == expected
    assert outcomes(cli("batch", tiny, "-", stdin=from_windows(clean) * 2).stdout) == expected * 2
    assert cli("batch", tiny, "-", stdin=from_windows(b"\n")).stdout == b""


def test_a_bad_request_gets_an_error_on_its_line_and_the_rest_run(cli, tiny):
    bad = {
        b'{"prompt": "cut sho': "not valid JSON",
        b'{"prompt": "caf\xe9"}': "UTF-8",
        b"[" * 100_000: "nested",
        b'{"prompt": "%s"}' % (b"x" * (33 << 20)): "32 MiB",
        b'{"prompt": "%s"}' % (b"x" * CONTEXT): str(CONTEXT),
        b'{"prompt": [%d]}' % VOCABULARY: str(VOCABULARY),
        b'{"prompt": [-1]}': "-1",
        b'{"prompt": "a", "stop_token_ids": [%d]}' % VOCABULARY: "stop_token_ids",
        b'{"prompt": "a", "colour": 1}': "colour",
        b'{"prompt": "a", "top_p": 2, "custom_id": "mine"}': "top_p",
    }
    good = json_lines(make_requests(1))
    result = cli("batch", tiny, "-", stdin=b"".join(line + b"\n" + good for line in bad), status=3)
    responses = outcomes(result.stdout)
    for response, named in zip(responses[::2], bad.values(), strict=True):
        assert named in response["error"]["message"]
    assert responses[-2]["custom_id"] == "mine"
    assert responses[1::2] == outcomes(cli("batch", tiny, "-", stdin=good).stdout) * len(bad)
    assert re.search(f"{len(bad)} of {2 * len(bad)} requests failed.*line 1.*not valid JSON", only_error(result))


def test_memory_does_not_grow_with_the_file(cli, tiny):
    def peak_kilobytes(count):
        line = json_lines([{"prompt": "a", "max_tokens": 1, "custom_id": "c" * 500, "user": "u" * 8000}])
        process = cli.start("batch", tiny, "-", "--max-batch", 4, "--threads", 1)
        feeding = threading.Thread(target=lambda: (process.stdin.write(line * count), process.stdin.flush()))
        feeding.start()
        for _ in range(count):
            assert b"choices" in process.stdout.readline()
        feeding.join()
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
        cli.finish(process)
        return peak

    # The longer file is 17 MB.
    assert peak_kilobytes(2000) < peak_kilobytes(200) + 4000


def test_a_killed_batch_resumes_with_no_line_lost_or_repeated(cli, tiny, files):
    requests, output = files
    lines = json_lines(make_requests(240)).splitlines(keepends=True)
    requests.write_bytes(b"".join(lines))
    for wanted in [1, 70, 140]:
        # Its input stays open and short, so the kill always finds it running.
        process = cli.start("batch", tiny, "-", "--output", output, "--resume", "--max-batch", 4)
        process.stdin.write(b"".join(lines[: wanted + 60]))
        process.stdin.flush()
        deadline = time.monotonic() + 60
        while not output.exists() or output.read_bytes().count(b"\n") < wanted:
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.002)
        process.kill()
        cli.finish(process, status=-9)
    cli("batch", tiny, requests, "--output", output, "--resume")
    assert outcomes(output.read_bytes()) == outcomes(cli("batch", tiny, requests).stdout)


def test_two_batches_never_share_an_output(cli, tiny, files):
    _, output = files
    first = cli.start("batch", tiny, "-", "--output", output)
    assert first.stderr.readline().startswith(b"Loading")
    assert "another batch" in cli.error("batch", tiny, "-", "--output", output, "--resume")
    cli.finish(first)


@pytest.mark.parametrize("kept_of_third_line", [0, 1, 40, -1])
def test_resuming_drops_a_partial_line_and_remembers_bad_requests(cli, tiny, files, kept_of_third_line):
    requests, output = files
    requests.write_bytes(from_windows(b"nonsense\n\n" + json_lines(make_requests(4))))
    whole = cli("batch", tiny, requests, status=3).stdout
    first, second, third, *_ = whole.splitlines(keepends=True)
    output.write_bytes(first + second + third[:kept_of_third_line])
    for _ in range(2):
        cli("batch", tiny, requests, "--output", output, "--resume", status=3)
        assert output.read_bytes().startswith(first + second)
        assert outcomes(output.read_bytes()) == outcomes(whole)


def test_a_full_disk_is_reported_and_the_batch_can_be_resumed(cli, tiny, files):
    requests, output = files
    requests.write_bytes(json_lines(make_requests(30)))

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    process = cli.start("batch", tiny, requests, "--output", output, preexec_fn=limit_file_size)
    assert f"cannot write to {output}" in only_error(cli.finish(process, status=1))
    cli("batch", tiny, requests, "--output", output, "--resume")
    assert outcomes(output.read_bytes()) == outcomes(cli("batch", tiny, requests).stdout)


@pytest.mark.parametrize(
    ("others", "reason"),
    [
        ([{"prompt": "a", "custom_id": "other"}, {"prompt": "b"}], "line 1 does not answer line 1"),
        ([{"prompt": "a", "custom_id": "first"}, {"prompt": "c"}], "line 2 does not answer line 2"),
        ([{"prompt": "a", "custom_id": "first"}, {"messages": [user("b")]}], "line 2 does not answer line 2"),
        ([{"prompt": "a", "custom_id": "first"}], "line 2 comes after"),
    ],
)
def test_an_output_of_other_requests_is_left_untouched(cli, tiny, files, others, reason):
    requests, output = files
    written = cli("batch", tiny, "-", stdin=json_lines([{"prompt": "a", "custom_id": "first"}, {"prompt": "b"}])).stdout
    output.write_bytes(written + b'{"id')
    requests.write_bytes(json_lines(others))
    assert reason in cli.error("batch", tiny, requests, "--output", output, "--resume")
    assert output.read_bytes() == written + b'{"id'


@pytest.mark.parametrize("precious", [b"my notes", b"my notes\n", b'{"a": 1}', b'{"prompt": "a"}\n'])
def test_an_existing_file_is_never_overwritten(cli, tiny, files, precious):
    requests, output = files
    requests.write_bytes(json_lines(make_requests(1)))
    output.write_bytes(precious)
    assert "already exists" in cli.error("batch", tiny, requests, "--output", output)
    assert "is not a response" in cli.error("batch", tiny, requests, "--output", output, "--resume")
    assert output.read_bytes() == precious


def test_the_requests_are_never_their_own_output(cli, tiny, files):
    requests, link = files
    requests.write_bytes(json_lines(make_requests(1)))
    link.symlink_to(requests)
    assert "also the file of requests" in cli.error("batch", tiny, requests, "--output", link, "--resume")
    with requests.open("ab") as appended:
        result = cli.finish(cli.start("batch", tiny, requests, stdout=appended), status=1)
    assert "also the file of requests" in only_error(result)
    assert requests.read_bytes() == json_lines(make_requests(1))


def test_requests_that_cannot_be_read_leave_no_output(cli, tiny, files):
    requests, output = files
    assert f"cannot open {requests}" in cli.error("batch", tiny, requests, "--output", output)
    assert "is a folder" in cli.error("batch", tiny, tiny, "--output", output)
    assert not output.exists()
