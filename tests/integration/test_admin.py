"""Authorization and actions of the maintainer tabs, served in this process."""

import base64
import hashlib
import json
import re
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace

import gradio as gr
import itsdangerous
import pytest
from gradio_client.exceptions import AppError

from h3_studio.admin.auth import get_launch_overrides
from h3_studio.admin.tabs import add_admin_tabs
from h3_studio.workers.local import LocalExecutor
from tests.support.hub import READ_TOKEN, WRITE_TOKEN, MockHub
from tests.support.servers import call_via_queue, create_client, iter_queue_messages, launch_in_process

pytestmark = pytest.mark.slow

ARGUMENTS_BY_ENDPOINT = {"compile": [True, True], "upload": [True], "packages": [], "verify": []}
OAUTH_SECRET = "of this test's own app"
SPACE_ID = "owner/studio"


class MockHubWithRoles(MockHub):
    """A user's name is also their role in the organization Owner."""

    def handle_whoami(self, request):
        user = super().handle_whoami(request)
        return user | {"orgs": [{"name": "Owner", "roleInOrg": user["name"]}, {"name": "x", "roleInOrg": "admin"}]}


@pytest.fixture
def hub_class():
    return MockHubWithRoles


@pytest.fixture
def hub_token():
    """The Space's own token may write, so a handler that fell back to it would admit anyone."""
    return WRITE_TOKEN


@pytest.fixture
def space_hub(hub):
    hub.add_repo(SPACE_ID, {}, "space")
    hub.tokens |= {"hf_stranger": ("stranger", "write")}
    hub.tokens |= {f"hf_oauth_{name}": (name, "read") for name in ("owner", "admin", "write", "read", "contributor")}
    return hub


@contextmanager
def serve_admin_tabs(model, **setting_overrides):
    model = replace(model, settings=replace(model.settings, debug=True, **setting_overrides))
    with gr.Blocks(analytics_enabled=False) as app:
        add_admin_tabs(model, LocalExecutor(model))
    with launch_in_process(app, **get_launch_overrides(model.settings)) as url:
        yield url


@pytest.fixture(scope="module")
def local_url(model):
    with serve_admin_tabs(model) as url:
        yield url


@pytest.fixture(scope="module")
def local_client(local_url):
    with closing(create_client(local_url)) as client:
        yield client


@pytest.fixture(scope="module")
def space_url(model):
    with serve_admin_tabs(model, space_id=SPACE_ID) as url:
        yield url


def test_no_handlers_without_debug(model):
    with gr.Blocks(analytics_enabled=False) as app:
        add_admin_tabs(model, LocalExecutor(model))
    assert not app.fns


def test_only_local_debug_server_binds_loopback(settings):
    assert get_launch_overrides(settings) == {}
    assert get_launch_overrides(replace(settings, debug=True)) == {"server_name": "127.0.0.1", "share": False}
    assert get_launch_overrides(replace(settings, debug=True, space_id=SPACE_ID)) == {}


def test_verify_reports_errors(local_client, local_url):
    assert re.search(r"dense attention: video [\d.e-]+, audio [\d.e-]+", local_client.predict(api_name="/verify"))
    (table,) = call_via_queue(local_url, "follow_verify")["output"]["data"]
    assert "<th>Setting</th><th>video</th><th>audio</th>" in table
    assert re.search(r"<td>int8, dense attention</td><td>[\d.e-]+</td><td>[\d.e-]+</td>", table)


def test_build_outlives_its_connection(model, monkeypatch):
    may_finish = threading.Event()

    def build_package(*arguments):
        yield "First stack."
        assert may_finish.wait(60)
        yield "Second stack."

    monkeypatch.setattr("h3_studio.admin.tabs.build_package", build_package)
    with serve_admin_tabs(model) as url:
        with closing(iter_queue_messages(url, "compile", [False, False])) as messages:
            next(message for message in messages if "First stack." in str(message))
        assert "still running" in call_via_queue(url, "compile", [False, False])["output"]["error"]
        may_finish.set()
        assert "First stack.\nSecond stack." in call_via_queue(url, "follow_build")["output"]["data"][0]
        assert "stack" not in str(call_via_queue(url, "follow_build", headers={"host": "studio.example"}))


def test_packages_lists_key(local_client, model):
    assert model.package_key in local_client.predict(api_name="/packages")


def test_build_with_upload_requires_repo(local_client, monkeypatch):
    monkeypatch.delenv("H3_AOTI_REPO", raising=False)
    with pytest.raises(AppError, match="H3_AOTI_REPO is not set"):
        local_client.predict(True, False, api_name="/compile")


@pytest.mark.parametrize("headers", [{"x-forwarded-for": "192.0.2.1"}, {"host": "studio.example"}], ids=str)
def test_proxied_request_is_rejected(local_url, headers):
    for endpoint, arguments in ARGUMENTS_BY_ENDPOINT.items():
        assert "only on this machine" in call_via_queue(local_url, endpoint, arguments, headers)["output"]["error"]


@pytest.mark.parametrize(
    "token", [None, "", "hf_made_up", "hf_two\nlines", READ_TOKEN, "hf_stranger", "hf_oauth_owner"]
)
def test_token_without_write_access_is_rejected(space_url, space_hub, capfd, token):
    for endpoint, arguments in ARGUMENTS_BY_ENDPOINT.items():
        response = call_via_queue(space_url, endpoint, arguments, oauth_token=token)
        assert f"may write to {SPACE_ID}" in response["output"]["error"]
        assert "hf_" not in str(response)
    assert "hf_" not in "".join(capfd.readouterr())


def test_client_with_read_token_is_rejected(space_url, space_hub, capfd):
    with closing(create_client(space_url, oauth_token=READ_TOKEN)) as client:
        assert "did not confirm" in str(client.submit(api_name="/packages").exception())
    assert "hf_" not in "".join(capfd.readouterr())


def test_write_token_is_accepted_until_revoked(space_url, space_hub, capfd):
    assert call_via_queue(space_url, "packages", oauth_token=WRITE_TOKEN)["success"]
    with closing(create_client(space_url, oauth_token=WRITE_TOKEN)) as client:
        assert "Uncompiled" in client.predict(api_name="/packages")
        del space_hub.tokens[WRITE_TOKEN]
        with pytest.raises(AppError, match="did not confirm"):
            client.predict(api_name="/packages")
    assert "hf_" not in "".join(capfd.readouterr())


def make_session_headers(token, secret=OAUTH_SECRET):
    """Return the cookie that Gradio sets after a sign-in. Its profile always names the owner."""
    profile = {"name": "owner", "preferred_username": "owner", "profile": "", "picture": ""}
    info = {"access_token": token, "scope": "openid profile", "expires_at": time.time() + 600, "userinfo": profile}
    signer = itsdangerous.TimestampSigner(hashlib.sha256(f"{secret}-v4".encode()).hexdigest())
    return {"cookie": "session=" + signer.sign(base64.b64encode(json.dumps({"oauth_info": info}).encode())).decode()}


def test_signed_in_user_needs_write_role(model, space_hub, monkeypatch):
    oauth = {"OAUTH_CLIENT_ID": "id", "OAUTH_CLIENT_SECRET": OAUTH_SECRET, "OAUTH_SCOPES": "openid profile"}
    for name, value in (oauth | {"OPENID_PROVIDER_URL": space_hub.endpoint}).items():
        monkeypatch.setattr(gr.oauth, name, value)
    for name, value in (oauth | {"SYSTEM": "spaces", "SPACE_ID": SPACE_ID}).items():
        monkeypatch.setenv(name, value)
    # On a Space, Gradio starts a hot reloader, which parses every loaded module and outlives the app.
    monkeypatch.setattr("gradio.http_server.watchfn_spaces", lambda reloader: None)
    with serve_admin_tabs(model, space_id=SPACE_ID) as url:

        def is_admitted(token, secret=OAUTH_SECRET):
            return call_via_queue(url, "packages", headers=make_session_headers(token, secret))["success"]

        assert all(is_admitted(f"hf_oauth_{name}") for name in ("owner", "admin", "write"))
        assert not any(is_admitted(f"hf_oauth_{name}") for name in ("read", "contributor", "revoked"))
        assert not is_admitted("hf_oauth_owner", "of another app")
