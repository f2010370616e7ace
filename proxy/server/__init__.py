"""Everything that touches a socket. A request starts in app.py."""
