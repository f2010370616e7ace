"""The upstreams: connections to them, their queues, and their models. Nothing here knows a client's request."""
