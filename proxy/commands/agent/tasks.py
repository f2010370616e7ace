"""The tasks, and how each is judged: by what the workspace and the answer hold in the end, not by the way there."""

import re
from dataclasses import dataclass, field

from proxy.commands.agent.tools import TOOLS, Workspace
from proxy.jsonio import Json
from proxy.text.calls.reading import BEGINNINGS

SYSTEM_PROMPT = (
    "You are a coding agent in a small project. Use the tools to look at files and to change them; do not guess. "
    "When the task is done, give a short final answer."
)

_GREET = 'def greet(name):\n    print("Hello, " + name + "!")\n    return \'done\'\n'
_PROJECT = {
    "README.md": "# Shop\nThe retry limit is set in src/net/policy.py.\n",
    "app.ini": "[server]\nhost = localhost\nport = 7342\n",
    "settings.py": 'NAME = "shop"\nDEBUG = True\nWORKERS = 4\n',
    "conf/cache.yaml": "size: 64\nttl: 915\n",
    "client/VERSION": "2.14.7\n",
    "server/VERSION": "5.3.61\n",
    "src/net/policy.py": "BACKOFF = 1.5\nRETRY_LIMIT = 37\n",
    "src/billing/intake.py": "def parse_invoice(text):\n    return text.split()\n",
    "src/accounts/quota.py": "MIN_USERS = 1\nMAX_USERS = 20\n",
}

_TOOL_NAME = "|".join(TOOLS)
_CALL_AS_TEXT = re.compile(
    rf"""{BEGINNINGS.pattern.pattern}|</tool_call>|<tool_response>"""
    rf"""|["'](?:name|tool|function)["']\s*:\s*["'](?:{_TOOL_NAME})["']|\b(?:{_TOOL_NAME})\(\s*(?:\w+\s*=|{{)"""
)


@dataclass(frozen=True)
class Task:
    name: str
    prompt: str
    answer_has: tuple[str, ...] = ()
    changed_files: dict[str, str] = field(default_factory=dict)  # all others must stay as they were
    tickets: list[Json] = field(default_factory=list)
    todos: list[Json] = field(default_factory=list)
    needs_tools: bool = True

    def new_workspace(self) -> Workspace:
        return Workspace(dict(_PROJECT))

    def fault_in_outcome(self, workspace: Workspace, answer: str) -> str | None:
        wanted = _PROJECT | self.changed_files
        for path in wanted | workspace.files:
            if workspace.files.get(path, "").strip() != wanted.get(path, "").strip():
                return f"{path} is not as asked" if path in self.changed_files else f"it changed {path} unasked"
        if _comparable(workspace.tickets) != _comparable(self.tickets):
            return "the tickets are not as asked"
        if _comparable(workspace.todos) != _comparable(self.todos):
            return "the to-do list is not as asked"
        plain = answer.replace("*", "")  # Markdown may stress single letters
        missing = [text for text in self.answer_has if not re.search(rf"(?i)(?<!\d){re.escape(text)}(?!\d)", plain)]
        return f"the answer lacks {missing[0]}" if missing else None


def _comparable(items: list[Json]) -> str:
    return repr(items).lower()


def shows_call(answer: str) -> bool:
    return _CALL_AS_TEXT.search(answer) is not None


def _edited(path: str, old: str, new: str) -> dict[str, str]:
    return {path: _PROJECT[path].replace(old, new)}


TASKS = (
    Task("read a file", "Which port does app.ini set?", answer_has=("7342",)),
    Task("search", "Which file defines the function parse_invoice?", answer_has=("intake.py",)),
    Task(
        "write a file",
        "Create the file notes.txt with exactly this content: Ship on Friday",
        changed_files={"notes.txt": "Ship on Friday"},
    ),
    Task(
        "edit a file",
        "In settings.py, change DEBUG from True to False. Leave the rest as it is.",
        changed_files=_edited("settings.py", "True", "False"),
    ),
    Task(
        "read two files",
        "Which versions do client/VERSION and server/VERSION hold? Give both.",
        answer_has=("2.14.7", "5.3.61"),
    ),
    Task(
        "follow a pointer",
        "README.md names the file in which the retry limit is set. What is the limit?",
        answer_has=("37",),
    ),
    Task(
        "search, then edit",
        "Find where MAX_USERS is set, and change its value to 50.",
        changed_files=_edited("src/accounts/quota.py", "20", "50"),
    ),
    Task("recover from an error", "Read conf/cache.yml, and tell me the ttl.", answer_has=("915",)),
    Task(
        "typed arguments",
        'Create an urgent ticket with the title "Login fails", priority 2, and the labels auth and web.',
        tickets=[{"title": "Login fails", "priority": 2, "urgent": True, "labels": ["auth", "web"]}],
    ),
    Task(
        "nested arguments",
        'Set the to-do list to two items: "Write tests", which is done, and "Fix bug", which is not.',
        todos=[{"text": "Write tests", "done": True}, {"text": "Fix bug", "done": False}],
    ),
    Task(
        "code with quotes",
        f"Create the file greet.py with exactly this code:\n\n```python\n{_GREET}```",
        changed_files={"greet.py": _GREET},
    ),
    Task(
        "no tool needed",
        "What does the abbreviation JSON stand for?",
        answer_has=("JavaScript Object Notation",),
        needs_tools=False,
    ),
)
