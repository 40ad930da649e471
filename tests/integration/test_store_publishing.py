"""Pushing a store to the mock Hub, and starting from the pushed store."""

import pytest

from h3_engine.errors import CheckpointError, InputError
from h3_engine.weights.publish import push_store
from h3_engine.weights.source import open_checkpoint
from tests.support.checkpoints import get_miniature_directory, make_settings
from tests.support.hub import READ_TOKEN, WRITE_TOKEN
from tests.support.stores import (
    ConversionInterruptedError,
    assert_converted_from,
    get_weight_downloads,
    interrupt_after,
    open_and_convert,
    open_and_load,
    sample_fold_request,
    truncate_file,
)


@pytest.fixture
def hub_token():
    return WRITE_TOKEN


def get_downloaded_components(hub):
    return {path.split("/")[0] for path in get_weight_downloads(hub)}


@pytest.mark.slow
@pytest.mark.usefixtures("report_every_file")
def test_published_store_round_trip_downloads_only_what_is_missing(tmp_path, hub, hub_source_settings, settings):
    first, second, third = sample_fold_request(1), sample_fold_request(2, "transformer_ref"), sample_fold_request(3)
    store = open_and_convert(hub_source_settings, folds=[first])
    assert len(get_weight_downloads(hub)) == len(set(get_weight_downloads(hub)))  # folded in the same pass
    hub.requests.clear()
    open_and_convert(hub_source_settings, folds=[first, second])
    assert get_downloaded_components(hub) == {"transformer_ref"}
    with pytest.raises(ConversionInterruptedError):
        open_and_convert(hub_source_settings, interrupt_after(2), [third])  # incomplete, so it is not published

    assert push_store(store, "owner/store") == f"owner/store@{hub.repos['model', 'owner/store'].refs['main']}"
    repo = hub.repos["model", "owner/store"]
    assert repo.private
    assert not any(str(tmp_path).encode() in content for content in repo.files.values())

    hub.requests.clear()
    consumer_settings = make_settings(tmp_path / "consumer", model_repo="owner/store")
    weights = open_and_load(consumer_settings, folds=[first])
    assert_converted_from(weights, get_miniature_directory())
    assert all("owner/store" in request.path for request in hub.requests)
    assert list(weights.get_extra_folds("transformer")) == [first.digest]
    assert list(weights.get_extra_folds("transformer_ref")) == [second.digest]

    del weights  # unmaps the file that is truncated next
    hub.requests.clear()
    truncate_file(open_checkpoint(consumer_settings).directory / "vae/outer.safetensors")
    assert third.digest in open_and_load(consumer_settings, folds=[third]).get_extra_folds("transformer")
    assert get_downloaded_components(hub) == {"vae", "transformer"}

    push_store(open_and_convert(settings), "owner/store")  # replaces the entire previous store
    assert not any("folds" in path for path in repo.files)


def has_commit_request(hub):
    return any("/commit/" in request.path for request in hub.requests)


@pytest.mark.parametrize(
    ("repo", "message"), [("owner/public", "is public"), ("owner/notes", "not a store"), ("a/b/c", "not a Hub id")]
)
def test_push_rejects_unsuitable_repo(hub, settings, repo, message):
    hub.add_repo("owner/public", {})
    hub.add_repo("owner/notes", {"notes.txt": b"notes"}, private=True)
    with pytest.raises(InputError, match=message):
        push_store(open_and_convert(settings), repo)
    assert not has_commit_request(hub)


def test_push_rejects_unconverted_checkpoint(hub):
    with pytest.raises(CheckpointError, match="not a finished store"):
        push_store(get_miniature_directory(), "owner/new")
    assert not has_commit_request(hub)


@pytest.mark.parametrize("hub_token", [READ_TOKEN])
def test_push_with_read_token_fails_without_leaking_it(hub, settings):
    with pytest.raises(CheckpointError, match="may write to") as error:
        push_store(open_and_convert(settings), "owner/new")
    assert READ_TOKEN not in str(error.value)
    assert not has_commit_request(hub)
