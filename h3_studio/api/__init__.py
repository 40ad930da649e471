"""The Gradio and MCP endpoints."""
