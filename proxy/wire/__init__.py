"""What upstreams send, and the events that client APIs write from. No I/O."""
