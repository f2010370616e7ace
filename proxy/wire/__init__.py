"""The APIs' shapes, and the way of a reply from the upstream's bytes to the client's. No I/O."""
