"""Authorization of maintainers. A hidden endpoint is still callable, so every handler calls `require_maintainer`."""

from typing import Any
from urllib.parse import urlsplit

import gradio as gr
import huggingface_hub

from h3_engine.errors import H3Error
from h3_engine.settings import Settings

LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")
PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


def get_launch_overrides(settings: Settings) -> dict[str, Any]:
    """Return the `Blocks.launch` arguments that restrict a debug server outside a Space to loopback."""
    return {"server_name": "127.0.0.1", "share": False} if settings.debug and not settings.space_id else {}


def require_maintainer(
    settings: Settings, request: gr.Request, token: gr.OAuthToken | None, profile: gr.OAuthProfile | None
) -> None:
    """Raise unless the caller is a maintainer.

    Call this in the server process: a warm GPU worker still holds the request of the user that it was forked for.
    """
    if not settings.space_id:
        if not _is_local_request(request):
            raise H3Error("The maintainers' tabs answer only on this machine; open the page at 127.0.0.1.")
    elif token is None or not token.token:  # without a token, the Hub client would send the Space's HF_TOKEN
        raise H3Error(f"Sign in as someone who may write to {settings.space_id}.")
    elif not _has_write_access(settings.space_id, token.token, is_signed_in=profile is not None):
        raise H3Error(f"The Hub did not confirm that you may write to {settings.space_id}.")


def _is_local_request(request: gr.Request) -> bool:
    # A proxy or tunnel also connects from loopback, but it adds headers or forwards the public host name.
    host = urlsplit("//" + request.headers.get("host", "")).hostname
    is_proxied = any(name in request.headers for name in PROXY_HEADERS)
    return request.client.host in LOOPBACK_HOSTS and host in LOOPBACK_HOSTS and not is_proxied


def _has_write_access(space_id: str, token: str, is_signed_in: bool) -> bool:
    """Return whether `token` belongs to someone who may write to `space_id`.

    A token from this Space's OAuth sign-in only identifies the user, so the user's role is checked. Any other token is
    caller input and must itself have write permission. Checking only its owner would accept a read-only token, or one
    that the owner's sign-in gave to another site.
    """
    try:
        if not is_signed_in:
            huggingface_hub.auth_check(space_id, repo_type="space", token=token, write=True)
            return True
        user = huggingface_hub.whoami(token)
        organizations = [org["name"] for org in user.get("orgs", ()) if org.get("roleInOrg") in ("admin", "write")]
        return space_id.split("/")[0].lower() in map(str.lower, [user["name"], *organizations])
    except Exception:  # not logged: the HTTP client's errors can contain the token
        return False
