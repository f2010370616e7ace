"""Keeps a local model from staying an agent's default.

Claude Code and Codex save what the user picks with `/model` in the user's own settings. Under `launch` that is a local
model, which would break the next plain `claude` or `codex`. Neither has a switch against it, so the choice is undone.

`watcher.py` is a process that looks at the settings for as long as a launch lasts. `keeper.py` decides whether the
default there is the user's own, together with the other launches. `settings_file.py` reads and writes the file.
"""
