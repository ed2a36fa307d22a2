"""Downloads from a mock hub, and the cache that Tessera shares with huggingface_hub."""

import hashlib
import json
import random
import select
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
from mock_hub import REPOSITORY, MockHub

ALL = ("config", "tokenizer", "weights")
WEIGHTS = random.Random(0).randbytes(300_000)
WEIGHTS_ETAG = hashlib.sha256(WEIGHTS).hexdigest()
FILES = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b'{"eos_token_id": 2}',
    "tokenizer.json": b'{"model": {}}',
    "chat_template.jinja": b"",
    "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
    "model.safetensors": WEIGHTS,
}


@pytest.fixture
def hub():
    hub = MockHub(FILES | {"pytorch_model.bin": b"never wanted"})
    yield hub
    hub.stop()


class Client:
    """Runs fetch_model with an environment that holds only what the test gives it."""

    def __init__(self, program, hub, home):
        self.program, self.hub, self.home = program, hub, home
        self.cache = home / "hub"
        self.repository = self.cache / "models--org--model"

    def start(self, model=REPOSITORY, parts=ALL, **variables):
        environment = {"HF_HOME": self.home, "HF_ENDPOINT": self.hub.url() + "/"} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([self.program, model, *parts], env=environment, cwd=self.home, **pipes)

    def finish(self, process):
        output, errors = process.communicate(timeout=60)
        assert process.returncode == 0, errors
        *self.progress, folder = output.splitlines()
        return Path(folder)

    def fetch(self, *arguments, **variables):
        return self.finish(self.start(*arguments, **variables))

    def error(self, *arguments, **variables):
        process = self.start(*arguments, **variables)
        _, errors = process.communicate(timeout=60)
        assert process.returncode == 1
        assert len(errors.splitlines()) == 1
        return errors


@pytest.fixture
def client(build_dir, hub, tmp_path):
    return Client(build_dir / "fetch_model", hub, tmp_path)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def weight_ranges(hub):
    return [request.range for request in hub.downloads() if request.name == "model.safetensors"]


def wait_for_weights(process):
    assert any(line.startswith("model.safetensors") for line in process.stdout)


@pytest.mark.parametrize("mirror", [False, True])
def test_a_model_is_downloaded_once(client, hub, mirror):
    hub.mirror = mirror
    folder = client.fetch()
    assert folder == client.repository / "snapshots" / hub.commit
    assert contents(folder) == FILES
    assert client.progress[-1] == "model.safetensors 300000 300000"
    # Only the hub itself can vouch that a file does not exist.
    assert (client.repository / ".no_exist").exists() != mirror

    hub.requests.clear()
    assert client.fetch() == folder
    assert not hub.downloads()
    assert mirror or {request.name for request in hub.requests} == {"config.json"}


def test_only_the_parts_that_a_command_needs_are_fetched(client, hub):
    assert set(contents(client.fetch(REPOSITORY, ["config"]))) == {"config.json", "generation_config.json"}
    hub.publish({"tokenizer.json": b"{}", "model.safetensors": WEIGHTS})
    assert set(contents(client.fetch(REPOSITORY, ["tokenizer"]))) == {"tokenizer.json"}
    assert 'has no "config.json"' in client.error()


def test_shards_are_those_that_the_index_names(client, hub):
    def sharded(*names):
        index = json.dumps({"weight_map": dict(enumerate(names))}).encode()
        shards = {"a b#.safetensors": b"first", "sub/2.safetensors": b"second"}
        return {"config.json": b"{}", "model.safetensors.index.json": index, **shards}

    files = sharded("a b#.safetensors", "sub/2.safetensors")
    hub.publish(files | {"consolidated.safetensors": WEIGHTS})
    assert contents(client.fetch()) == files
    hub.publish(sharded("3.safetensors"))
    assert 'has no "3.safetensors"' in client.error()
    hub.publish(sharded("../outside.safetensors"))
    assert "not a file within its folder" in client.error()


def test_revisions_are_followed_and_share_unchanged_files(client, hub):
    old = client.fetch()
    new_files = FILES | {"config.json": b"{}"}
    hub.publish(new_files)
    hub.publish(FILES | {"config.json": b"{ }"}, "refs/pr/1")
    assert contents(client.fetch()) == new_files
    assert contents(client.fetch(f"{REPOSITORY}@refs/pr/1"))["config.json"] == b"{ }"
    assert weight_ranges(hub) == [None]
    for variables in ({}, {"HF_HUB_OFFLINE": "1"}):
        assert client.fetch(f"{REPOSITORY}@{hub.commit}", **variables) == old
        assert contents(client.fetch(**variables)) == new_files


def test_huggingface_hub_reads_our_cache(client, hub):
    folder = client.fetch()
    for name in FILES:
        found = huggingface_hub.hf_hub_download(REPOSITORY, name, cache_dir=client.cache, local_files_only=True)
        assert Path(found) == folder / name
    missing = huggingface_hub.try_to_load_from_cache(REPOSITORY, "tokenizer_config.json", cache_dir=client.cache)
    assert missing is huggingface_hub._CACHED_NO_EXIST
    scan = huggingface_hub.scan_cache_dir(client.cache)
    assert not scan.warnings
    assert scan.size_on_disk == sum(map(len, FILES.values()))


def test_we_read_the_cache_of_huggingface_hub_and_name_blobs_alike(client, hub, tmp_path):
    hub.mirror = True  # huggingface_hub would take storage on the same host for a part of the hub
    for name in FILES:
        theirs = huggingface_hub.hf_hub_download(
            REPOSITORY, name, cache_dir=client.cache, endpoint=hub.url(), token=False
        )
    hub.requests.clear()
    hub.mirror = False
    assert client.fetch(HF_HUB_OFFLINE="1") == client.fetch() == Path(theirs).parent
    assert not hub.downloads()
    ours = client.fetch(HF_HUB_CACHE=tmp_path / "other")
    assert ours.is_relative_to(tmp_path / "other")
    assert all((ours / name).readlink() == (Path(theirs).parent / name).readlink() for name in FILES)


def test_the_default_cache_is_under_the_home_folder(client, tmp_path):
    assert client.fetch(HF_HOME="", HOME=tmp_path).is_relative_to(tmp_path / ".cache/huggingface/hub")


def test_a_dropped_connection_is_resumed_while_the_file_grows(client, hub):
    hub.cut_at = [1000, 2000, 3000, 4000]
    assert contents(client.fetch()) == FILES
    assert weight_ranges(hub) == [None, "bytes=1000-", "bytes=2000-", "bytes=3000-", "bytes=4000-"]


def test_a_server_that_ignores_ranges_still_gives_the_right_file(client, hub):
    hub.cut_at, hub.honours_ranges = [1000], False
    assert contents(client.fetch()) == FILES


def test_a_killed_download_never_looks_whole_and_resumes(client, hub):
    hub.may_finish.clear()
    with client.start() as process:
        wait_for_weights(process)
        process.kill()
    hub.may_finish.set()
    (partial,) = client.repository.glob("blobs/*.incomplete")
    size = partial.stat().st_size
    assert not (partial.parent / WEIGHTS_ETAG).exists()
    assert "is not in the cache" in client.error(f"{REPOSITORY}@{hub.commit}", HF_HUB_OFFLINE="1")
    assert contents(client.fetch()) == FILES
    assert weight_ranges(hub) == [None, f"bytes={size}-"]


@pytest.mark.parametrize("size", [len(WEIGHTS) // 2, len(WEIGHTS)])
def test_a_partial_file_of_huggingface_hub_may_have_holes_and_is_not_resumed(client, size):
    (client.repository / "blobs").mkdir(parents=True)
    (client.repository / f"blobs/{WEIGHTS_ETAG}.incomplete").write_bytes(bytes(1000) + WEIGHTS[1000:size])
    assert contents(client.fetch()) == FILES


@pytest.mark.parametrize("size_error", [-1, 1])
def test_a_file_of_the_wrong_size_is_not_kept(client, hub, size_error):
    hub.size_error = size_error
    assert "the download of model.safetensors" in client.error()
    assert not list(client.repository.glob("snapshots/*/model.safetensors"))


def test_two_programs_at_once_download_a_file_once(client, hub):
    hub.may_finish.clear()
    first = client.start()
    wait_for_weights(first)
    second = client.start()
    assert select.select([second.stdout], [], [], 60)[0]
    assert second.stdout.readline() == "waiting for model.safetensors\n"
    hub.may_finish.set()
    assert contents(client.finish(second)) == contents(client.finish(first)) == FILES
    assert weight_ranges(hub) == [None]


def test_a_cached_model_works_without_the_hub(client, hub):
    folder = client.fetch()
    hub.requests.clear()
    assert client.fetch(HF_HUB_OFFLINE="TRUE") == folder
    assert not hub.requests
    hub.status = 503
    assert client.fetch() == folder
    hub.stop()
    assert client.fetch() == folder
    assert f"cannot reach {hub.url()}" in client.error("org/other")


def test_offline_what_was_never_fetched_is_named(client):
    assert "HF_HUB_OFFLINE" in client.error(HF_HUB_OFFLINE="1")
    client.fetch(REPOSITORY, ["config"])
    assert '"tokenizer.json" is not in the cache, and HF_HUB_OFFLINE' in client.error(HF_HUB_OFFLINE="1")


@pytest.mark.parametrize("source", ["variable", "file"])
def test_a_token_opens_a_gated_model_and_goes_only_to_the_hub(client, hub, source):
    hub.token = "hf_made_up"
    assert "is gated" in client.error()
    assert "check that your access token" in client.error(HF_TOKEN="hf_wrong")
    if source == "file":
        (client.home / "token").write_bytes(b"hf_made_up\r\n")
    assert contents(client.fetch(HF_TOKEN="hf_made_up" if source == "variable" else "")) == FILES
    assert [request.authorization for request in hub.requests if request.server == "storage"] == [None]


@pytest.mark.parametrize("mirror", [False, True])
def test_a_wrong_id_or_revision_is_explained_and_leaves_nothing(client, hub, mirror):
    hub.mirror = mirror
    assert "org/modle is not a folder" in client.error("org/modle")
    assert 'revision "v9"' in client.error(f"{REPOSITORY}@v9")
    assert not client.cache.exists()


@pytest.mark.parametrize(
    "model", ["", "gpt2", "./none", "a/b/c", "a/..", "a/b?x", "a--b/c", "a/b@", "a/b@../x", "a/b\n"]
)
def test_a_malformed_id_is_refused_before_any_request(client, hub, model):
    assert "neither a folder nor a Hugging Face id" in client.error(model)
    assert not hub.requests


def test_a_folder_is_used_as_it_is(client, hub):
    (client.home / REPOSITORY).mkdir(parents=True)
    assert client.fetch() == Path(REPOSITORY)
    assert not hub.requests
    (client.home / "model.gguf").touch()
    assert "is a file" in client.error("model.gguf")


def test_other_failures_name_their_cause(client, hub):
    (client.home / "file").touch()
    assert "Set HF_HOME" in client.error(HF_HUB_CACHE=client.home / "file")
    assert "not an http or https address" in client.error(HF_ENDPOINT="mirror")
    hub.etag = "../escape"
    assert "did not give the commit, ETag and size" in client.error()
    hub.etag = None
    hub.publish({"config.json": b"{}", "pytorch_model.bin": b"pickle"})
    assert "has no safetensors weights" in client.error()
