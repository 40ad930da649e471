import pytest

from h3_studio.cli import main
from h3_studio.deploy.bundle import SPACE_TORCH_VERSION
from tests.support.deployment import SPACE
from tests.support.hub import READ_TOKEN, WRITE_TOKEN


def test_new_space_is_private_on_zerogpu(deployment_hub, capsys):
    assert main(["deploy", SPACE, "--set", "H3_AOTI_REPO=owner/packages"]) == 0
    space = deployment_hub.repos["space", SPACE]
    assert space.private
    assert f"/spaces/{SPACE}" in capsys.readouterr().out
    assert (space.settings["sdk"], space.settings["hardware"]) == ("gradio", "zero-a10g")
    assert space.settings["variables"] == {"H3_AOTI_REPO": "owner/packages"}
    assert "secrets" not in space.settings
    assert f"torch=={SPACE_TORCH_VERSION}" in space.files["requirements.txt"].decode().splitlines()
    assert not [name for name in space.files if name.startswith("tests/")]


def test_update_deletes_only_stale_product_files(deployment_hub, monkeypatch):
    files = {"h3_engine/stale.py": b"", ".gitattributes": b"", "custom/notes.md": b""}
    space = deployment_hub.add_repo(SPACE, files, "space", private=True)
    monkeypatch.setenv("READER", READ_TOKEN)
    assert main(["deploy", SPACE, "--secret", "HF_TOKEN=READER"]) == 0
    assert "h3_engine/stale.py" not in space.files
    assert {".gitattributes", "custom/notes.md", "app.py"} < set(space.files)
    assert space.private
    assert space.settings == {"secrets": {"HF_TOKEN": READ_TOKEN}}


def test_update_changes_hardware(deployment_hub):
    space = deployment_hub.add_repo(SPACE, {}, "space", private=True)
    assert main(["deploy", SPACE, "--hardware", "rtx-pro-6000"]) == 0
    assert space.settings["hardware"] == "rtx-pro-6000"


def test_unconfirmed_public_deploy_creates_nothing(deployment_hub, capsys):
    assert main(["deploy", SPACE, "--public"]) == 2
    notice = capsys.readouterr().err
    assert not deployment_hub.repos
    assert all(text in notice for text in ("EU", "UK", "South Korea", "USA", "/LICENSE", "--yes"))


def test_confirmed_public_deploy_changes_visibility_last(deployment_hub):
    assert main(["deploy", SPACE, "--public", "--yes"]) == 0
    assert not deployment_hub.repos["space", SPACE].private
    assert deployment_hub.requests[-1].method == "PUT"


def test_public_space_stays_public_and_shows_notice(deployment_hub, capsys):
    space = deployment_hub.add_repo(SPACE, {}, "space")
    assert main(["deploy", SPACE]) == 0
    assert not space.private
    assert "South Korea" in capsys.readouterr().err


def test_private_flag_hides_public_space(deployment_hub):
    space = deployment_hub.add_repo(SPACE, {}, "space")
    assert main(["deploy", SPACE, "--private"]) == 0
    assert space.private


@pytest.mark.parametrize(
    "arguments",
    [
        ["studio"],
        [SPACE, "--set", WRITE_TOKEN],
        [SPACE, "--set", f"KEY={WRITE_TOKEN}"],
        [SPACE, "--secret", f"HF_TOKEN={WRITE_TOKEN}"],
        [SPACE, "--secret", "NOT_SET_ANYWHERE"],
        [SPACE, "--secret", "KEY=HF_TOKEN", "--set", "KEY=1"],
    ],
)
def test_invalid_arguments_send_nothing_and_hide_token(deployment_hub, capsys, arguments):
    assert main(["deploy", *arguments]) == 2
    assert not deployment_hub.requests
    assert WRITE_TOKEN not in "".join(capsys.readouterr())


def test_hub_error_shows_server_message(deployment_hub, capsys):
    assert main(["deploy", "other/studio"]) != 0
    assert "rights to write" in capsys.readouterr().err


def test_failed_deploy_masks_secret_and_stays_private(deployment_hub, capsys, monkeypatch):
    monkeypatch.setenv("RESERVED", "swordfish")
    assert main(["deploy", SPACE, "--secret", "RESERVED", "--public", "--yes"]) != 0
    stderr = capsys.readouterr().err
    assert "is not allowed" in stderr
    assert "swordfish" not in stderr
    assert deployment_hub.repos["space", SPACE].private
