"""How much of an agent's prompt llama-server reads while the user waits, alone and through the proxy.

Each real agent is recorded once, and replayed for each template and kind of model. Only the server's tokenizer,
template and cache matter here, so it runs one small layer of random weights, and a script gives the replies.
"""
