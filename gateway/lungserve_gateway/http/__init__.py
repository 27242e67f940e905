"""The HTTP API: routes, authentication, upload limits and the uvicorn server."""
