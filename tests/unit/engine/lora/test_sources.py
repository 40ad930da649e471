"""LoRAs from the mock Hub, and the limits on what an untrusted user can make this machine download."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from h3_engine.errors import InputError
from h3_engine.lora import sources
from h3_engine.lora.sources import from_hub_id, resolve_lora
from h3_engine.schema.request import Lora
from h3_engine.settings import Settings
from tests.support.hub import READ_TOKEN, make_error_response

FILE_BYTES = 100_000  # large enough that directory entries do not affect the size limits


@pytest.fixture
def hub_token():
    return READ_TOKEN


@pytest.fixture(autouse=True)
def multi_file_repo(hub):
    hub.add_repo("someone/many", {f"{name}.safetensors": name.encode() * FILE_BYTES for name in "abcdef"})


@pytest.fixture
def settings(tmp_path):
    return Settings("miniature", "fp32", "cpu", tmp_path / "cache")


def resolve_untrusted(name, settings):
    return resolve_lora(from_hub_id(f"someone/many/{name}.safetensors"), settings)[1]


def list_cached_loras(settings):
    return sorted(path.stem for path in settings.cache.rglob("*.safetensors"))


def test_single_file_repo_is_downloaded_once_per_commit(hub, settings):
    files = {"v1/adapter_model.safetensors": b"first", "v1/adapter_config.json": json.dumps({}).encode()}
    repo = hub.add_repo("someone/style", files | {"sample.mp4": b"clip"})
    for _ in range(2):
        name, path = resolve_lora(Lora("someone/style"), settings)
    assert (name, path.read_bytes()) == ("someone/style/v1/adapter_model.safetensors", b"first")
    assert hub.get_downloaded_paths() == list(files)
    assert path.with_name("adapter_config.json").exists()
    repo.commit(files | {"v1/adapter_model.safetensors": b"second"})
    assert resolve_lora(Lora("someone/style"), settings)[1].read_bytes() == b"second"


def test_untrusted_source_gets_no_token_or_private_cache(hub, settings):
    hub.add_repo("owner/private", {"secret.safetensors": b"secret"}, private=True)
    assert resolve_lora(Lora("owner/private"), settings)[1].read_bytes() == b"secret"
    hub.requests.clear()
    with pytest.raises(InputError, match="not public"):
        resolve_lora(from_hub_id("owner/private"), settings)
    assert resolve_untrusted("a", settings).read_bytes() == b"a" * FILE_BYTES
    assert {request.token for request in hub.requests} == {None}


@pytest.fixture
def local_file(tmp_path, monkeypatch):
    """A file whose relative path is also a Hub id."""
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "someone/many/a.safetensors"
    path.parent.mkdir(parents=True)
    path.write_bytes(b"local")
    return path


def test_only_trusted_source_prefers_local_file(settings, local_file):
    assert resolve_lora(Lora("someone/many/a.safetensors"), settings)[1].read_bytes() == b"local"
    assert resolve_untrusted("a", settings).read_bytes() == b"a" * FILE_BYTES


def test_untrusted_path_is_rejected_without_hub_request(hub, settings, local_file):
    paths = (str(local_file), "a.safetensors", "../a/b.safetensors", "a/b/../c.safetensors", "a/b/c.bin")
    for text in (*paths, "", None, 7):
        with pytest.raises(InputError):
            from_hub_id(text)
    with pytest.raises(InputError, match="Hub id"):
        resolve_lora(Lora(local_file, from_visitor=True), settings)
    assert not hub.requests


def test_missing_safetensors_path_is_not_a_hub_id(hub, settings):
    assert resolve_lora(Lora("loras/missing.safetensors"), settings)[0] == "missing.safetensors"
    assert not hub.requests


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("someone/many", "has 6 .safetensors files; name one"),
        ("someone/many/z.safetensors", "has no z.safetensors"),
        ("someone/pickled", "has no .safetensors file"),
        ("someone/absent", "not public"),
        ("some--one/a..b", "not public"),
        ("someone/many/a.safetensors", "larger than the limit"),
    ],
)
def test_invalid_source_is_rejected_before_download(hub, settings, monkeypatch, source, message):
    hub.add_repo("someone/pickled", {"adapter_model.bin": b"pickle"})
    monkeypatch.setattr(sources, "MAX_UNTRUSTED_FILE_BYTES", FILE_BYTES - 1)
    with pytest.raises(InputError, match=message):
        resolve_lora(from_hub_id(source), settings)
    assert not hub.get_downloaded_paths()


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_UNTRUSTED_CACHE_FILES", 2), ("MAX_UNTRUSTED_CACHE_BYTES", int(2.5 * FILE_BYTES))]
)
def test_full_cache_evicts_least_recently_used(hub, settings, monkeypatch, limit, value):
    monkeypatch.setattr(sources, limit, value)
    files = resolve_untrusted("a", settings), resolve_untrusted("b", settings)
    with pytest.raises(InputError, match="try again in 10 minutes"):  # both requests may still be queued
        resolve_untrusted("c", settings)

    for timestamp, file in enumerate(files, 1):
        for path in (file.parent, *file.parent.rglob("*")):
            os.utime(path, (timestamp, timestamp))
    resolve_untrusted("a", settings)
    resolve_untrusted("c", settings)
    assert list_cached_loras(settings) == ["a", "c"]
    assert len(hub.get_downloaded_paths()) == 3


def test_cache_limit_holds_under_concurrency(hub, settings, monkeypatch):
    monkeypatch.setattr(sources, "MAX_UNTRUSTED_CACHE_FILES", 3)
    with ThreadPoolExecutor(12) as pool:
        futures = [pool.submit(resolve_untrusted, name, settings) for name in "aabbccddeeff"]
    assert {type(future.exception()) for future in futures} == {type(None), InputError}
    assert len(list_cached_loras(settings)) == len(hub.get_downloaded_paths()) == 3


def test_failed_download_leaves_no_file_and_is_retried(hub, settings, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            hub, "handle_resolve", lambda *_, **__: make_error_response(403, "https://signed.example/?secret")
        )
        with pytest.raises(InputError, match="could not be fetched") as error:
            resolve_untrusted("a", settings)
    assert "secret" not in str(error.value)
    assert not list_cached_loras(settings)
    assert resolve_untrusted("a", settings).exists()
