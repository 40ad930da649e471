"""Identifies the client of an HTTP request, whose share of the queues and the disk it uses."""

from starlette.requests import HTTPConnection

from h3_engine.settings import Settings
from h3_studio.api.gradio_compat import get_current_request


def get_client_id(request: HTTPConnection, settings: Settings) -> str:
    """Return the client's address. It is not a credential: it decides only which share is charged.

    Outside a Space, uvicorn has already applied the X-Forwarded-For of a proxy that FORWARDED_ALLOW_IPS lists.
    """
    if settings.space_id and (addresses := request.headers.get("x-forwarded-for")):
        return addresses.partition(",")[0].strip()[:64]
    return request.client.host if request.client else ""


def get_current_client_id(settings: Settings) -> str:
    """Return the client of the Gradio handler that is running."""
    request = get_current_request()
    return "" if request is None else get_client_id(request, settings)
