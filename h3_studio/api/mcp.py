"""The endpoints as MCP tools. A file argument is a link to one of this server's own uploads or results."""

import json
from typing import Any
from urllib.parse import unquote

from gradio.mcp import GradioMCPServer
from gradio.processing_utils import add_root_url
from pydantic import TypeAdapter

from h3_engine.errors import H3Error, InputError
from h3_engine.schema.options import Option, get_options
from h3_engine.schema.request import Lora, Request
from h3_studio.api.gradio_schema import CLIP_API, get_main_key, get_options_by_alias, make_item_properties
from h3_studio.api.uploads import FILE_ROUTE, check_uploads, is_file_data, make_file_data
from h3_studio.service.storage import FileStore

TOOL_ENDPOINTS = ("/generate", "/estimate", "/rewrite", "/status", "/continue_job")  # not /stream: one result
_FILE_OPTIONS = {
    name: option for name, option in CLIP_API.options.items() if option.is_file or option.file_field or option.is_nested
}
_LINK_SCHEMA = {"type": "string", "format": "Gradio File Input - the link of an upload to this server, or of a result"}
# The GradioMCPServer methods whose overrides enforce the uploads-only rule and hide the admin endpoints.
_GUARD_METHODS = ("get_tool_to_endpoint", "convert_strings_to_filedata")


class UploadsOnlyMcpServer(GradioMCPServer):
    """Gradio forwards a tool call through a client in this process, which would upload any local path it is given."""

    def __init__(self, blocks: Any, file_store: FileStore) -> None:
        self._file_store = file_store
        super().__init__(blocks)

    def get_tool_to_endpoint(self) -> dict[str, str]:
        """Exclude the admin endpoints, to which every tool call would appear to come from localhost."""
        tools = super().get_tool_to_endpoint()
        return {tool: endpoint for tool, endpoint in tools.items() if endpoint in TOOL_ENDPOINTS}

    def _auth_enabled(self) -> bool:
        """If this is true, Gradio's client in this process sends the caller's credentials, such as the API key."""
        return super()._auth_enabled() or "authorization" in self._get_request_headers(set())

    def get_input_schema(self, tool_name: str, parameters: dict[str, str] | None = None) -> tuple[Any, list[Any]]:
        """Describe the file arguments as links. Gradio detects neither optional files nor files in lists."""
        schema, _ = super().get_input_schema(tool_name, parameters)
        properties = schema["properties"]
        options = {name: option for name, option in _FILE_OPTIONS.items() if name in properties}
        for name, option in options.items():
            description = properties[name].get("description", "")
            properties[name] = {"anyOf": [_make_file_schema(option), {"type": "null"}], "description": description}
        return schema, [[name] for name, option in options.items() if option.is_file]

    def convert_strings_to_filedata(self, value: dict[str, Any], filedata_positions: Any) -> dict[str, Any]:
        arguments = _convert_fields(_FILE_OPTIONS, value)
        check_uploads(self._file_store, arguments)  # the converted links, and any file object that the caller sent
        return arguments

    def postprocess_output_data(self, data: list[Any], root_url: str) -> list[Any]:
        """Return one content block per result, with reports as JSON. Gradio would return the `repr` of them all."""
        results = add_root_url(list(data[0]) if isinstance(data[0], list | tuple) else data, root_url, None)
        blocks = [json.dumps(item) if isinstance(item, dict) and not is_file_data(item) else item for item in results]
        return super().postprocess_output_data(blocks, root_url)


def check_uploads_only_guard(blocks: Any) -> None:
    """Raise H3Error unless the launched `blocks` serves MCP through UploadsOnlyMcpServer.

    The guard depends on Gradio's internals. If one is renamed, Gradio's own code runs and reads any local path.
    """
    has_overrides = all(hasattr(GradioMCPServer, name) for name in _GUARD_METHODS)
    if not has_overrides or not isinstance(getattr(blocks, "mcp_server_obj", None), UploadsOnlyMcpServer):
        raise H3Error(
            "The MCP server that restricts file arguments to uploads is not in place with this version of Gradio; "
            "install the version in requirements.txt, with its mcp extra."
        )


def _make_file_schema(option: Option) -> dict[str, Any]:
    if option.is_file:
        return _LINK_SCHEMA
    if option.is_nested:
        properties = {
            each.name: _make_file_schema(each)
            if each.is_file or each.file_field
            else TypeAdapter(each.annotation).json_schema()
            for each in get_options(option.value_type)
        }
        shot_schema = {"type": "object", "properties": properties, "required": ["prompt"]}
        return {"anyOf": [_LINK_SCHEMA, {"type": "array", "items": shot_schema}]}
    properties = make_item_properties(option)
    main_key = get_main_key(option)
    if option.value_type is not Lora:  # whose source may also be a Hub id
        properties[main_key] = _LINK_SCHEMA
    item_schema = {"type": "object", "properties": properties, "required": [main_key]}
    return {"type": "array", "items": {"anyOf": [properties[main_key], item_schema]}}


def _convert_fields(options: dict[str, Option], values: Any) -> Any:
    """Return `values` with the links of `options` replaced by file objects."""
    if not isinstance(values, dict):
        return values
    return {key: _convert_value(options[key], value) if key in options else value for key, value in values.items()}


def _convert_value(option: Option, value: Any) -> Any:
    if value is not None and (option.is_file or (option.is_nested and isinstance(value, str))):
        return _convert_link(option.api_name, value)
    if not isinstance(value, list):
        return _convert_fields(get_options_by_alias(Request), value) if option.is_nested else value
    if option.is_nested:
        return [_convert_fields(get_options_by_alias(option.value_type), item) for item in value]
    return [_convert_item(option, item) for item in value] if option.file_field else value


def _convert_item(option: Option, item: Any) -> dict[str, Any]:
    key = get_main_key(option)
    entry = item if isinstance(item, dict) else {key: item}
    if option.value_type is Lora and FILE_ROUTE not in str(entry.get(key)):  # a Hub id
        return entry
    return entry | {key: _convert_link(option.api_name, entry.get(key))}


def _convert_link(name: str, link: Any) -> dict[str, Any]:
    """Return the file object of a link. Its host is never contacted: its path alone identifies the upload."""
    if not isinstance(link, str) or FILE_ROUTE not in link:
        hint = "upload the file to this server, as with upload_file_to_gradio, and give the link that it returns"
        raise InputError(f"Only uploaded files are read; for {name}, {hint}.", param=name)
    return make_file_data(unquote(link.partition(FILE_ROUTE)[2]))
