"""hub_resolve against a mock hub, and beside huggingface_hub in one cache."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from checkpoint_probe import Kind, finish, probe, start
from huggingface_hub import scan_cache_dir
from huggingface_hub.utils import WeakFileLock
from mock_hub import MODEL, MockHub, Reply, checksum, is_download

FIRST, SECOND = "model-1 of 2.safetensors", "model-2.safetensors"
INDEX = "model.safetensors.index.json"
METADATA = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b"{}",
    "tokenizer.json": b'{"model": {}}',
    "chat_template.jinja": b"",
    "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
}
NEEDED = METADATA | {
    INDEX: json.dumps({"weight_map": {"a": FIRST, "b": SECOND}}).encode(),
    FIRST: random.Random(1).randbytes(1_500_000),
    SECOND: b"the second shard",
}
FILES = NEEDED | dict.fromkeys(["README.md", "vocab.json", "onnx/model.onnx", "other.safetensors"], b"unused")
FIRST_BLOB = checksum(FIRST, FILES[FIRST])


@pytest.fixture
def hub():
    mock = MockHub(FILES)
    yield mock
    mock.close()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / ".cache/huggingface/hub"


@pytest.fixture
def environment(hub, tmp_path):
    """Nothing of the user's settings or cache, and no hub but the mock."""
    kept = {name: value for name, value in os.environ.items() if name.endswith("SAN_OPTIONS")}
    return kept | {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url + "/"}


@pytest.fixture
def fetch(build_dir, environment, tmp_path):
    def run(*arguments, files="everything", model=MODEL, **variables):
        return probe(build_dir, files, model, *arguments, env=environment | variables, cwd=tmp_path)

    return run


@pytest.fixture
def official(environment):
    """Evaluate a call to huggingface_hub. It reads its settings on import, so it gets its own process."""

    def evaluate(expression):
        script = f"from huggingface_hub import hf_hub_download, snapshot_download; print({expression})"
        quiet = environment | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        return subprocess.check_output([sys.executable, "-c", script], env=quiet, text=True).strip()

    return evaluate


def contents(outcome):
    folder = Path(outcome.value)
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if not path.is_dir()
    }


def partial(cache):
    return cache / "models--owner--tiny/blobs" / f"{FIRST_BLOB}.incomplete"


def on_first_shard(hub, change, times=1000):
    """Change the replies to the first downloads of the large shard."""
    hub.tamper = lambda request, reply: (
        change(reply) if is_download(request, FIRST) and len(hub.downloads(FIRST)) <= times else None
    )


def test_fetches_only_what_qvl_needs(fetch, hub):
    assert contents(fetch(files="metadata")) == METADATA
    outcome = fetch()
    assert contents(outcome) == NEEDED
    assert len(hub.downloads()) == len(NEEDED) - 1  # an empty file needs no request
    progress = [(done, total) for task, done, total in outcome.progress if task == f"Downloading {FIRST}"]
    assert progress == sorted(progress)
    assert progress[-1] == (len(FILES[FIRST]),) * 2


def test_a_single_file_wins_over_shards(fetch, hub):
    hub.publish(FILES | {"model.safetensors": b"whole"})
    assert [name for name in contents(fetch()) if name.endswith(".safetensors")] == ["model.safetensors"]
    assert fetch(HF_HUB_OFFLINE="1").value


def test_a_cached_model_costs_one_request_or_none(fetch, hub):
    folder = fetch().value
    hub.requests.clear()
    for outcome in (fetch(hub.refs["main"]), fetch(HF_HUB_OFFLINE="true"), fetch()):
        assert (outcome.value, outcome.notices) == (folder, [])
    assert [request.path for request in hub.requests] == [f"/api/models/{MODEL}/revision/main"]


def test_huggingface_hub_reuses_what_qvl_wrote(fetch, hub, cache, official):
    folder = fetch().value
    hub.requests.clear()
    assert official(f"hf_hub_download({MODEL!r}, {FIRST!r}, local_files_only=True)") == f"{folder}/{FIRST}"
    assert official(f"snapshot_download({MODEL!r}, allow_patterns={list(NEEDED)})") == folder
    assert hub.downloads() == []
    report = scan_cache_dir(cache)
    assert (report.warnings, report.size_on_disk) == ([], sum(map(len, NEEDED.values())))


def test_qvl_reuses_what_huggingface_hub_wrote(fetch, hub, official):
    folder = official(f"snapshot_download({MODEL!r})")
    hub.requests.clear()
    assert fetch(HF_HUB_OFFLINE="1").value == folder
    assert fetch().value == folder
    assert hub.downloads() == []


def test_a_cache_that_lacks_a_file_is_never_used_unsaid(fetch, official):
    names = NEEDED.keys() - {"generation_config.json"}
    official(f"[hf_hub_download({MODEL!r}, name) for name in {names}]")
    assert "generation_config.json" in fetch(HF_HUB_OFFLINE="1").notices[0]
    official(f"snapshot_download({MODEL!r}, allow_patterns='config.json')")  # records the commit's files
    fetch(HF_HUB_OFFLINE="1").assert_refused(Kind.NOT_FOUND, "lacks generation_config.json")
    assert contents(fetch()) == NEEDED


def test_waits_for_the_lock_of_huggingface_hub(build_dir, environment, hub, cache):
    lock = cache / ".locks/models--owner--tiny" / f"{FIRST_BLOB}.lock"
    lock.parent.mkdir(parents=True)
    with WeakFileLock(lock):
        process = start(build_dir, "everything", MODEL, env=environment)
        assert "Waiting for another process" in process.stderr.readline()
        partial(cache).with_suffix("").write_bytes(FILES[FIRST])
    assert contents(finish(process)) == NEEDED
    assert hub.downloads(FIRST) == []


def test_concurrent_runs_download_once(build_dir, environment, hub):
    processes = [start(build_dir, "everything", MODEL, env=environment) for _ in range(3)]
    assert [contents(finish(process)) for process in processes] == [NEEDED] * 3
    assert len(hub.downloads(FIRST)) == 1


def test_follows_a_branch_and_keeps_unchanged_files(fetch, hub):
    old = fetch().value
    hub.publish(FILES | {SECOND: b"retrained"})
    assert fetch(files="metadata").value != old
    assert fetch(HF_HUB_OFFLINE="1").value == old
    assert contents(fetch())[SECOND] == b"retrained"
    assert contents(fetch(HF_HUB_OFFLINE="1"))[SECOND] == b"retrained"
    assert len(hub.downloads(FIRST)) == 1


def test_revisions(fetch, hub):
    commit = hub.publish(FILES | {SECOND: b"proposed"}, "refs/pr/1")
    assert fetch("refs/pr/1").value.endswith(commit)
    assert fetch("refs/pr/1", HF_HUB_OFFLINE="1").value.endswith(commit)
    fetch("v9").assert_refused(Kind.NETWORK, "404", "Invalid rev id: v9", "revision")
    fetch("../../x").assert_refused(Kind.INVALID, "revision")
    hub.refs["a" * 40] = commit
    fetch("a" * 40).assert_refused(Kind.NETWORK, "in place of")


def test_a_deleted_blob_is_fetched_again(fetch, cache):
    fetch()
    partial(cache).with_suffix("").unlink()
    fetch(HF_HUB_OFFLINE="1").assert_refused(Kind.NOT_FOUND, "HF_HUB_OFFLINE", f"lacks {FIRST}")
    assert contents(fetch()) == NEEDED


def test_the_fingerprint_is_the_blobs(build_dir, fetch, tmp_path):
    here, there = fetch().value, fetch(HF_HOME=str(tmp_path / "other")).value
    before = probe(build_dir, "fingerprint", here).value
    assert probe(build_dir, "fingerprint", there).value == before
    Path(here, SECOND).write_bytes(FILES[SECOND].upper())
    assert probe(build_dir, "fingerprint", here).value != before


@pytest.mark.parametrize("failure", ["refuses", "hangs", "is down", "refuses the update"])
def test_a_cached_model_outlives_the_hub(fetch, hub, failure):
    folder = fetch().value
    hub.publish(FILES | {SECOND: b"retrained"})
    hub.tamper = {
        "refuses": lambda request, reply: Reply(403, {}),
        "hangs": lambda request, reply: replace(reply, cut_after=0, stalls=True),
        "refuses the update": lambda request, reply: Reply(403, {}) if SECOND in request.path else None,
    }.get(failure)
    if failure == "is down":
        hub.close()
    outcome = fetch(HF_HUB_ETAG_TIMEOUT="1" if failure == "hangs" else "")
    assert outcome.value == folder
    assert "Using the cached copy" in outcome.notices[0]


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        (Reply(401, {"X-Error-Message": "Invalid username"}), ["401 (Invalid username)", "set HF_TOKEN"]),
        (Reply(403, {}, b"not on the \x1b\xff list\n"), ["403 (not on the ?? list)", "gated"]),
        (Reply(404, {}, b"<html>"), ["404. Check the model's id"]),
        (Reply(200, {}, b"<html>Log in to the Wi-Fi"), ["names no commit"]),
        (Reply(302, {"Location": "file:///nothing"}), ["not https"]),
    ],
)
def test_a_refusal_is_reported_at_once(fetch, hub, refusal, words):
    hub.tamper = lambda request, reply: refusal
    fetch().assert_refused(Kind.NETWORK, MODEL, *words)
    assert len(hub.requests) == 1


def test_a_gated_model_lists_its_files_and_refuses_them(fetch, hub):
    gate = Reply(403, {"X-Error-Message": "Access is restricted"})
    hub.tamper = lambda request, reply: gate if "/resolve/" in request.path else None
    fetch(HF_TOKEN="secret").assert_refused(
        Kind.NETWORK, "config.json", "Access is restricted", "granted access"
    )


def test_without_a_hub_or_a_cache(fetch, hub):
    fetch(HF_HUB_OFFLINE="1").assert_refused(Kind.NOT_FOUND, "HF_HUB_OFFLINE", MODEL)
    assert hub.requests == []
    hub.tamper = lambda request, reply: Reply(302, {"Location": request.path})
    fetch().assert_refused(Kind.NETWORK, "redirects more than")
    hub.close()
    fetch().assert_refused(Kind.NETWORK, f"cannot reach {hub.url}", "HF_ENDPOINT")
    fetch(HF_ENDPOINT=hub.url.removeprefix("http://")).assert_refused(Kind.INVALID, "HF_ENDPOINT")


@pytest.mark.parametrize("model", ["./tiny", "/no/such", "tiny", "a/b/c", "../b", "~/b", "a/", "a--b/c", ""])
def test_a_missing_path_is_not_asked_for(fetch, hub, model):
    fetch(model=model).assert_refused(Kind.NOT_FOUND, f"there is no folder {model}")
    assert hub.requests == []


def test_local_paths(fetch, hub, tmp_path):
    (tmp_path / MODEL).mkdir(parents=True)
    assert fetch().value == MODEL
    (tmp_path / "tiny.gguf").touch()
    fetch(model="tiny.gguf").assert_refused(Kind.INVALID, "GGUF")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("files", "kind", "words"),
    [
        (FILES | {"config.json": b'{"model_type": "qwen3_5"}'}, Kind.UNSUPPORTED, "qwen3_5"),
        ({"adapter_config.json": b"{}", "adapter_model.safetensors": b"x"}, Kind.UNSUPPORTED, "PEFT"),
        ({"tiny-Q8_0.gguf": b"x"}, Kind.UNSUPPORTED, "GGUF"),
        (METADATA | {"pytorch_model.bin": b"x"}, Kind.UNSUPPORTED, "pytorch_model.bin"),
        ({name: FILES[name] for name in FILES if name != SECOND}, Kind.NOT_FOUND, SECOND),
        (
            FILES | {INDEX: b'{"weight_map": {"a": "../x.safetensors"}}', "../x.safetensors": b"x"},
            Kind.INVALID,
            "../x",
        ),
    ],
)
def test_a_model_that_cannot_run_costs_no_weights(fetch, hub, files, kind, words):
    hub.publish(files)
    fetch().assert_refused(kind, words)
    assert hub.downloads(".safetensors") == []


def test_a_checksum_cannot_be_a_path(fetch, hub, tmp_path):
    hub.tamper = lambda request, reply: replace(reply, headers=reply.headers | {"ETag": "../../../escaped"})
    fetch().assert_refused(Kind.NETWORK, "no checksum")
    assert list(tmp_path.rglob("*escaped*")) == []


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_alone(fetch, hub, cache, source):
    cache.mkdir(parents=True)
    (cache.parent / "token").write_text("from-file\r\n")
    assert fetch(HF_TOKEN="from-variable" if source == "variable" else "").value
    sent = {(request.is_storage, request.authorization) for request in hub.requests}
    assert sent == {(False, f"Bearer from-{source}"), (True, None)}


def test_a_token_is_one_line(fetch):
    fetch(HF_TOKEN="one\nHeader: two").assert_refused(Kind.INVALID, "HF_TOKEN")


def test_where_the_cache_is(fetch, tmp_path):
    variables = {}
    for name, value, place in [
        ("HF_HOME", "", ".cache/huggingface/hub"),
        ("XDG_CACHE_HOME", f"{tmp_path}/xdg", "xdg/huggingface/hub"),
        ("HF_HOME", "~/home", "home/hub"),
        ("HF_HUB_CACHE", f"{tmp_path}/models", "models"),
    ]:
        variables[name] = value
        assert fetch(files="metadata", **variables).value.startswith(
            f"{tmp_path}/{place}/models--owner--tiny/"
        )
    (tmp_path / "file").touch()
    fetch(HF_HOME=f"{tmp_path}/file").assert_refused(Kind.IO, "cannot write", "HF_HOME")


def test_dropped_connections_resume(fetch, hub):
    on_first_shard(hub, lambda reply: replace(reply, cut_after=200_000))
    assert contents(fetch()) == NEEDED
    assert [request.start for request in hub.downloads(FIRST)] == list(range(0, 1_500_000, 200_000))


def test_a_stalled_connection_resumes(fetch, hub):
    on_first_shard(hub, lambda reply: replace(reply, cut_after=1000, stalls=True), times=1)
    assert contents(fetch(HF_HUB_DOWNLOAD_TIMEOUT="1")) == NEEDED
    assert hub.downloads(FIRST)[1].start == 1000


def test_a_passing_server_error_is_retried(fetch, hub):
    hub.tamper = lambda request, reply: Reply(503, {}, b"busy") if len(hub.requests) in (1, 3, 6) else None
    assert contents(fetch()) == NEEDED


def test_retries_end_and_keep_what_arrived(fetch, hub, cache):
    on_first_shard(hub, lambda reply: Reply(200, {}, FILES[FIRST], cut_after=1000))
    fetch().assert_refused(Kind.NETWORK, FIRST, "lost the connection", "resumes")
    assert partial(cache).read_bytes() == FILES[FIRST][:1000]
    fetch(HF_HUB_OFFLINE="1").assert_refused(Kind.NOT_FOUND, "HF_HUB_OFFLINE")


def test_a_cancelled_download_resumes(fetch, hub, cache):
    on_first_shard(hub, lambda reply: replace(reply, cut_after=5000, stalls=True), times=1)
    fetch("main", 5000).assert_refused(Kind.CANCELLED, "cancelled")
    assert contents(fetch()) == NEEDED
    assert [request.start for request in hub.downloads(FIRST)] == [0, 5000]
    assert not partial(cache).exists()


@pytest.mark.parametrize(
    ("old_bytes", "starts"),
    [(FILES[FIRST], []), (b"wrong", [5, 0]), (FILES[FIRST] + b"!", [0])],
    ids=["whole", "wrong", "long"],
)
def test_old_partial_files_are_checked(fetch, hub, cache, old_bytes, starts):
    partial(cache).parent.mkdir(parents=True)
    partial(cache).write_bytes(old_bytes)
    assert contents(fetch()) == NEEDED
    assert [request.start for request in hub.downloads(FIRST)] == starts


def test_a_server_that_ignores_ranges(fetch, hub):
    on_first_shard(hub, lambda reply: Reply(200, {}, FILES[FIRST], 1000 if reply.status == 200 else None))
    assert contents(fetch()) == NEEDED
    assert len(hub.downloads(FIRST)) == 2


@pytest.mark.parametrize(
    ("name", "body", "words"),
    [
        (SECOND, b"THE SECOND SHARD", "checksum"),
        ("generation_config.json", b"[]", "checksum"),
        (SECOND, bytes(99), "more than"),
    ],
)
def test_wrong_bytes_never_enter_the_cache(fetch, hub, cache, name, body, words):
    hub.tamper = lambda request, reply: replace(reply, body=body) if is_download(request, name) else None
    fetch().assert_refused(Kind.NETWORK, name, words)
    assert list(cache.glob(f"*/blobs/{checksum(name, FILES[name])}")) == []
    hub.tamper = lambda request, reply: None
    assert contents(fetch()) == NEEDED


def test_a_disk_that_fills_loses_nothing(build_dir, environment, fetch, hub):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    outcome = probe(build_dir, "everything", MODEL, env=environment, preexec_fn=limit_file_size)
    outcome.assert_refused(Kind.IO, FIRST, "cannot write")
    assert contents(fetch()) == NEEDED
    assert [request.start for request in hub.downloads(FIRST)] == [0, 100_000]


def test_a_file_larger_than_the_disk_is_not_begun(fetch, hub, tmp_path):
    huge = {"X-Linked-Size": 2 * shutil.disk_usage(tmp_path).total}
    hub.tamper = lambda request, reply: (
        replace(reply, headers=reply.headers | huge) if FIRST in request.path else None
    )
    fetch().assert_refused(Kind.IO, FIRST, "MB free", "HF_HOME")
    assert hub.downloads(FIRST) == []


ADAPTER = {"adapter_config.json": b'{"peft_type": "LORA"}', "adapter_model.safetensors": b"weights"}


def test_an_adapter_costs_its_two_files_and_then_works_offline(hub, fetch):
    hub.publish(FILES | ADAPTER)
    fetch(files="adapter", HF_HUB_OFFLINE="1").assert_refused(Kind.NOT_FOUND, "HF_HUB_OFFLINE")
    assert contents(fetch(files="adapter")) == ADAPTER
    assert contents(fetch(files="adapter", HF_HUB_OFFLINE="1")) == ADAPTER


@pytest.mark.parametrize(
    ("files", "kind", "words"),
    [
        (FILES, Kind.NOT_FOUND, "no adapter_config.json"),
        ({"adapter_config.json": b"{}", "adapter_model.bin": b""}, Kind.UNSUPPORTED, "adapter_model.bin"),
        (ADAPTER | {"adapter_config.json": b'{"peft_type": "IA3"}'}, Kind.UNSUPPORTED, "peft_type"),
    ],
)
def test_an_adapter_that_cannot_run_costs_no_weights(hub, fetch, cache, files, kind, words):
    hub.publish(files)
    fetch(files="adapter").assert_refused(kind, words)
    assert list(cache.rglob("adapter_model.safetensors")) == []
