"""How long `think-proxy launch` takes before the agent starts. A script that notes the time stands in for it."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median


def _seconds_to_start(command: list[str], folder: Path) -> float:
    variables = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "XDG_STATE_HOME": str(folder)}
    began = time.time()
    return float(subprocess.run(command, env=variables, capture_output=True, check=True).stdout) - began


def report_launch(upstream: str, folder: Path, rounds: int) -> None:
    agent = folder / "claude"
    agent.write_text(f"#!{sys.executable}\nimport time\nprint(time.time())\n")
    agent.chmod(0o755)
    config = folder / "launch.yaml"
    config.write_text(f"upstreams: {{main: {{url: '{upstream}', models: {{model: {{context: 65536}}}}}}}}")
    commands = ([str(agent)], [sys.executable, "-m", "proxy", "launch", "claude", "--config", str(config)])
    pairs = [[_seconds_to_start(command, folder) for command in commands] for _ in range(rounds)]
    added, ratio = median(ours - alone for alone, ours in pairs), median(ours / alone for alone, ours in pairs)
    print(f"`launch` adds {added:.2f} s before the agent starts: {ratio:.0f}x the start of a bare Python")
