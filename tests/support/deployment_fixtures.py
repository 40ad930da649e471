import pytest


@pytest.fixture
def deployment_hub(tmp_path, monkeypatch):
    """A connected `DeploymentHub` with a write token. Deployments upload the shared checkout."""
    from h3_studio.deploy.bundle import collect_product_files
    from tests.support.deployment import DeploymentHub, get_shared_checkout
    from tests.support.hub import WRITE_TOKEN

    checkout = get_shared_checkout()
    for module in ("h3_studio.cli.deploy", "h3_studio.deploy.compile_job"):
        monkeypatch.setattr(f"{module}.collect_product_files", lambda: collect_product_files(checkout))
    with DeploymentHub() as server, server.connect(tmp_path / "hf-home", WRITE_TOKEN):
        yield server
