"""The client's side: aiohttp's server. A request starts in app.py."""
