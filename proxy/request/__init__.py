"""Builds all that goes to an upstream, and does no I/O.

plan.py     | What does the client want, under the config's rules? Decided once for each request
build.py    | What is sent to this upstream, on this try? It calls adapt.py, retry.py, text_tools.py and others
refusals.py | What is sent instead, if the upstream refuses that? Its last resort is the mends in mends/

probe.py and read_ahead.py make the requests that the proxy sends of its own accord.
"""
