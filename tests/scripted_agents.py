"""A scripted model that does the tasks of `check --agent`."""

import json

from proxy.commands.agent.tasks import TASKS
from tests.support import call, stream


def _read(path):
    return "read_file", {"path": path}


def _edit(path, old, new):
    return "edit_file", {"path": path, "old_text": old, "new_text": new}


_TODOS = [{"text": "Write tests", "done": True}, {"text": "Fix bug", "done": False}]
_CODE = """def greet(name):
    print("Hello, " + name + "!")
    return 'done'
"""
# Each task's calls, and then its answer.
SOLUTIONS = {
    "read a file": [_read("./app.ini"), "Port 7342."],
    "search": [("search", {"text": "parse_invoice"}), "src/billing/intake.py"],
    "write a file": [("write_file", {"path": "notes.txt", "content": "Ship on Friday\n"}), "Done."],
    "edit a file": [_edit("settings.py", "DEBUG = True", "DEBUG = False"), "Done."],
    "read two files": [_read("client/VERSION"), _read("server/VERSION"), "2.14.7 and 5.3.61."],
    "follow a pointer": [_read("README.md"), _read("src/net/policy.py"), "It is 37."],
    "search, then edit": [("search", {"text": "MAX_USERS"}), _edit("src/accounts/quota.py", "20", "50"), "Done."],
    "recover from an error": [_read("conf/cache.yml"), _read("conf/cache.yaml"), "915"],
    "typed arguments": [
        ("create_ticket", {"title": "Login fails", "priority": 2, "urgent": True, "labels": ["auth", "web"]}),
        "Done.",
    ],
    "nested arguments": [("set_todos", {"todos": _TODOS}), "Done."],
    "code with quotes": [("write_file", {"path": "greet.py", "content": _CODE}), "Done."],
    "no tool needed": ["JavaScript Object Notation."],
}


def task_of(body):
    return next(task.name for task in TASKS if task.prompt == body["messages"][1]["content"])


def turn_of(body):
    return sum(message["role"] == "assistant" for message in body["messages"])


def able_model(body):
    step = SOLUTIONS[task_of(body)][turn_of(body)]
    return stream(step if isinstance(step, str) else call(step[0], json.dumps(step[1])))
