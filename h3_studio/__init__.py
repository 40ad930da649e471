"""The web page, the API and the command line."""
