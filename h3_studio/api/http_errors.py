"""The JSON error response of every HTTP route, in the format of OpenAI's API."""

from starlette.responses import JSONResponse

from h3_engine.errors import H3Error, InputError

_STATUS_BY_CODE = {
    "invalid_api_key": 401,
    "api_key_required": 403,
    "cross_site_request": 403,
    "not_found": 404,
    "job_not_found": 404,
    "no_content": 404,
    "method_not_allowed": 405,
    "idempotency_conflict": 409,
    "request_too_large": 413,
    "queue_full": 429,
    "unavailable": 503,
    "storage_error": 507,
}
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": 'Basic realm="Any user name, and the API key as the password", charset="UTF-8"'},
    429: {"Retry-After": "5"},
}


def make_error_response(error: H3Error) -> JSONResponse:
    status = _STATUS_BY_CODE.get(error.code, 400 if isinstance(error, InputError) else 500)
    error_type = "invalid_request_error" if status < 500 else "server_error"
    # The text may quote an unknown key, which JSON allows to hold a lone surrogate.
    message, param = (text and text.encode(errors="replace").decode() for text in (str(error), error.param))
    body = {"error": {"message": message, "type": error_type, "code": error.code, "param": param}}
    return JSONResponse(body, status, _HEADERS_BY_STATUS.get(status))
