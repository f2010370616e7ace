"""All that comes down: an upstream's bytes in, the client's bytes out. No I/O."""
