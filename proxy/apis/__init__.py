"""The APIs that clients speak, one folder each. An API owns its paths, request, writer, keep-alive and errors.

To add one, add its folder and its line in `registry.py`. No I/O: an API asks its `Services` for that.
"""
