"""think-proxy's cost beside nginx's. Run `python -m benchmarks`; docs/performance.md has the method."""
