import pytest

from h3_engine.errors import H3Error, InputError
from h3_engine.settings import read_settings
from h3_studio.deploy.bundle import SPACE_TORCH_VERSION
from h3_studio.deploy.compile_job import start_compile_job
from tests.support.hub import WRITE_TOKEN


def test_job_uses_zerogpu_hardware_and_secret_token(deployment_hub, monkeypatch):
    monkeypatch.setenv("H3_AOTI_REPO", "owner/packages")
    assert start_compile_job(read_settings()) == f"{deployment_hub.endpoint}/jobs/owner/job-1"
    job = deployment_hub.started_job
    assert job["flavor"] == "rtx-pro-6000"
    assert f":{SPACE_TORCH_VERSION}-" in job["dockerImage"]
    assert deployment_hub.repos["dataset", "owner/packages-source"].private
    assert job.pop("secrets") == {"HF_TOKEN": WRITE_TOKEN}
    assert WRITE_TOKEN not in str(job)


@pytest.mark.parametrize(
    ("repo", "error_class", "message"),
    [("./packages", InputError, "OWNER/NAME"), ("other/packages", H3Error, "Could not start the Job")],
)
def test_job_requires_writable_hub_repo(deployment_hub, monkeypatch, repo, error_class, message):
    monkeypatch.setenv("H3_AOTI_REPO", repo)
    with pytest.raises(error_class, match=message):
        start_compile_job(read_settings())
    assert not [request for request in deployment_hub.requests if "/jobs/" in request.path]
