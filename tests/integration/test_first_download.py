"""What a first start downloads and reports, and downloads that fail."""

import asyncio
import re
import sys
import threading
from contextlib import closing
from dataclasses import replace

import pytest

import h3_core
from h3_core import CancelledError, CheckpointError, Request
from h3_engine.offload.manager import OffloadManager
from h3_engine.settings import RELEASED
from h3_engine.utils.hub import KNOWN_REVISIONS, download_file, pin_repo
from h3_engine.utils.progress import ByteProgressBar, print_status
from h3_engine.weights.conversion import execution, shards
from h3_engine.weights.conversion.execution import estimate_cost
from h3_engine.weights.conversion.tasks import plan_conversion
from h3_engine.weights.deferral import get_deferred_components
from h3_engine.weights.publish import push_store
from h3_engine.weights.source import open_checkpoint
from h3_studio.service.generation import GenerationService
from h3_studio.service.jobs import Job, JobSpec
from h3_studio.service.storage import FileStore
from h3_studio.ui.job_status import describe_job
from h3_studio.workers.executor import JobContext
from h3_studio.workers.local import LocalExecutor
from tests.support.generation import generate_latents, have_equal_latents
from tests.support.hub import WRITE_TOKEN, MockHub, make_error_response
from tests.support.media_files import write_image
from tests.support.stores import get_weight_downloads, open_and_convert


class FaultyHub(MockHub):
    """Calls `before_download` first, which may raise a response or block."""

    def before_download(self):
        pass

    def handle_resolve(self, request, **groups):
        if request.method == "GET":
            self.before_download()
        return super().handle_resolve(request, **groups)


@pytest.fixture(scope="module")
def hub_class():
    return FaultyHub


@pytest.fixture
def hub_token():
    return WRITE_TOKEN


def list_downloaded_components(hub):
    components = {path.partition("/")[0] for path in get_weight_downloads(hub)}
    hub.requests.clear()
    return components


def list_weights_statuses(model, request, directory, monkeypatch):
    """Run `request` as a server's job, and return what the page shows while its weights are prepared."""
    statuses, add_event = [], Job.add_event

    def record_status(job, event):
        add_event(job, event)
        if job.waiting and job.waiting.reason == "weights":
            statuses.append(describe_job(job, None, 2)["text"])

    monkeypatch.setattr(Job, "add_event", record_status)
    directory.mkdir()
    with closing(GenerationService(model, FileStore(directory, 60, 2**30), LocalExecutor(model)).jobs) as jobs:
        jobs.start()
        job = jobs.submit_job(JobSpec(model.plan(request).request))
        asyncio.run(job.wait_until_finished())
    assert job.error is None
    return statuses


@pytest.mark.slow
@pytest.mark.parametrize("is_store", [False, True])
def test_ref2va_is_fetched_by_first_run_with_references(
    hub, hub_source_settings, model, tmp_path, monkeypatch, is_store
):
    settings, lines = hub_source_settings, []
    if is_store:
        settings = replace(settings, model_repo=push_store(open_and_convert(model.settings), "owner/store"))
        manifest = hub.repos["model", "owner/store"].files["store.json"]
        hub.repos["model", "owner/store"].files["store.json"] = manifest.replace(b'"miniature"', b'"custom"')
    loaded = h3_core.load(settings, compiled=False, progress=lines.append)
    weights = loaded.engine.weights
    weights.offload_manager = OffloadManager(weights.components, loaded.engine.device)  # as on a GPU
    request = Request("A red ball.", canvas="64x32", duration=2, steps=1, seed=7)
    generate_latents(loaded, request)
    assert list_downloaded_components(hub) == {"text_encoder", "transformer", "vae", "audio_vae"}
    assert " GB" in lines[0]

    request = replace(request, references=(write_image(tmp_path / "reference.png", 64, 64),))
    if not is_store:  # a store's short download reports no progress, at which it could be cancelled
        monkeypatch.setattr(execution, "PROGRESS_INTERVAL_SECONDS", 0)
        job = JobContext()
        hub.before_download = job.cancel_event.set
        with pytest.raises(CancelledError):  # only the conversion checks the event, since there is no writer
            next(LocalExecutor(loaded).run_plan(loaded.plan(request), job=job))
        del hub.before_download
        first, *_, last = list_weights_statuses(loaded, request, tmp_path / "files", monkeypatch)
        assert re.fullmatch(r"Preparing the model for its first use\. Converting transformer_ref .* of disk .*", first)
        assert re.search(r"transformer_ref/\S+, (\S+B) of \1, 00:00 left$", last)
    # Offloaded too, since the last bits of a CPU matmul can depend on the alignment of its weights.
    reference = h3_core.load(model.settings, compiled=False)
    reference.engine.weights.offload_manager = OffloadManager(reference.engine.weights.components, loaded.engine.device)
    assert have_equal_latents(generate_latents(loaded, request), generate_latents(reference, request))
    assert list_downloaded_components(hub) == {"transformer_ref"}
    assert get_deferred_components(loaded.checkpoint, replace(settings, space_id="owner/studio")) == []


def test_cost_counts_downloads_and_shards_on_disk(hub, hub_source_settings, tmp_path):
    checkpoint = open_checkpoint(hub_source_settings)
    tasks = plan_conversion(checkpoint, "transformer", hub_source_settings.quant, tmp_path, "", ())
    cost = estimate_cost(tmp_path, tasks)
    sizes = [
        size
        for name, size in checkpoint.pin.files.items()
        if name.startswith("transformer/diffusion") and name.endswith("s")
    ]
    assert cost.download_bytes == sum(sizes)
    assert cost.store_bytes + min(sizes) <= cost.peak_disk_bytes < cost.store_bytes + cost.download_bytes


def test_released_repo_is_read_at_known_commit(hub):
    repo = hub.add_repo(RELEASED, {"a.json": b"1"})
    repo.commit({"a.json": b"22"})
    assert pin_repo(RELEASED).revision == repo.refs[KNOWN_REVISIONS[RELEASED]] != repo.refs["main"]
    assert pin_repo(RELEASED, "main").files == {"a.json": 2}


@pytest.mark.parametrize(("status", "failure_count", "attempt_count"), [(507, 3, 4), (507, 9, 4), (403, 9, 1)])
def test_failed_shard_is_retried(hub, tmp_path, status, failure_count, attempt_count):
    def fail_download():
        if len(hub.get_downloaded_paths()) <= failure_count:
            raise make_error_response(status, "Failed")

    hub.add_repo("owner/h3", {"shard.safetensors": b"content"})
    hub.before_download = fail_download
    if failure_count < attempt_count:
        assert download_file(pin_repo("owner/h3"), "shard.safetensors", tmp_path).read_bytes() == b"content"
    else:
        with pytest.raises(CheckpointError, match="owner/h3"):
            download_file(pin_repo("owner/h3"), "shard.safetensors", tmp_path)
    assert len(hub.get_downloaded_paths()) == attempt_count


def test_slow_download_reports_bytes(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "DOWNLOAD_REPORT_SECONDS", 0.01)
    hub.add_repo("owner/h3", {"a.safetensors": bytes(3000), "b.safetensors": bytes(1000)})
    pin, is_reported = pin_repo("owner/h3"), threading.Event()

    def record_line(line):
        if "3.00kB of 4.00kB" in line:
            is_reported.set()

    downloader = shards.ShardDownloader(pin, tmp_path, pin.files, record_line)
    downloader.download_shards(["a.safetensors"], wait_for=["a.safetensors"])
    hub.before_download = lambda: is_reported.wait(30)
    downloader.download_shards(["b.safetensors"], wait_for=["b.safetensors"])
    downloader.close()
    assert is_reported.is_set()


def test_closing_stops_running_download(hub, tmp_path):
    hub.add_repo("owner/h3", {"a.safetensors": bytes(3000)})
    pin, is_started = pin_repo("owner/h3"), threading.Event()
    downloader = shards.ShardDownloader(pin, tmp_path, pin.files, print)
    hub.before_download = lambda: (is_started.set(), downloader._cancel_event.wait(30))
    downloader.download_shards(["a.safetensors"], wait_for=[])
    assert is_started.wait(30)
    downloader.close()
    assert hub.get_downloaded_paths() == ["a.safetensors"]  # without a retry
    assert not (tmp_path / "a.safetensors").exists()


def test_terminal_overwrites_unfinished_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    bar = ByteProgressBar(2000)
    for done_bytes in (500, 2000):
        print_status(bar.format_line("Converting", done_bytes))
    unfinished, finished = capsys.readouterr().err.split("\r")
    assert "500B of 2.00kB" in unfinished
    assert "\n" not in unfinished
    assert finished.endswith("\n")
