import gradio as gr
import pytest
from gradio.mcp import GradioMCPServer

from h3_engine.errors import H3Error
from h3_studio.api.mcp import UploadsOnlyMcpServer, check_uploads_only_guard


@pytest.fixture
def blocks():
    def get_status() -> str:
        """Returns the status."""
        return "ok"

    with gr.Blocks(analytics_enabled=False) as app:
        gr.api(get_status, api_name="status")
    return app


def test_guard_accepts_uploads_only_server(blocks):
    blocks.mcp_server_obj = UploadsOnlyMcpServer(blocks, file_store=None)
    assert check_uploads_only_guard(blocks) is None


def test_guard_rejects_gradio_server(blocks):
    blocks.mcp_server_obj = GradioMCPServer(blocks)
    with pytest.raises(H3Error, match="restricts file arguments to uploads"):
        check_uploads_only_guard(blocks)


def test_guard_rejects_renamed_gradio_method(blocks, monkeypatch):
    blocks.mcp_server_obj = UploadsOnlyMcpServer(blocks, file_store=None)
    monkeypatch.delattr(GradioMCPServer, "convert_strings_to_filedata")
    with pytest.raises(H3Error, match="restricts file arguments to uploads"):
        check_uploads_only_guard(blocks)
