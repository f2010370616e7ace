"""Knows what upstreams send and take, and the events that client APIs write from. It does no I/O.

a request    | body.py; ollama_request.py; model_mention.py for one that is only relayed
a response   | sse.py cuts it up, and reader.py or ollama_reader.py reads it, with tokens.py and dialects.py
what is read | delta.py, which `reply/` turns into events.py
a server     | servers.py for its kind; models.py and model_reports.py for its models
its cache    | outline.py and cache_miss.py
"""
