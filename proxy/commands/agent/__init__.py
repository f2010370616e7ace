"""`think-proxy check --agent`: whether a model is fit for agent work.

`tasks.py` has the tasks, and `tools.py` the tools that they are done with. `loop.py` has a model do one, as an agent
would. `findings.py` sums up the results, `report.py` prints them, and `command.py` runs it all.
"""
