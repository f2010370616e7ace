"""The rules: what the upstream is sent, and what the client gets of its reply. No I/O."""
