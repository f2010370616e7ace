"""think-proxy. Its interface is the command and the config file; no name in this package is public."""

__version__ = "0.1.0"
