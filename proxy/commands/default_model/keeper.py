"""Tells the user's own default model from a local one, and puts the user's back.

Launches may overlap, each with other local models, and none may take another's model for the user's choice. So all
that watch one settings file share a folder:

    turn.lock      held while the settings or this folder are read or written
    own.json       the user's latest own choice, such as {"model": "opus"}
    NAME.models    the local models of one launch
    NAME.alive     locked for as long as that launch lasts; the system frees it if the process dies
"""

import contextlib
import hashlib
import json
import secrets
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from proxy.commands import settings_file
from proxy.commands.settings_file import Settings

_PATIENCE_SECONDS = 5  # with another launch that has the turn


class Keeper:
    def __init__(self, file: Path, keys: list[str], state_folder: Path) -> None:
        """`keys` are those that the agent writes when a model is picked: "model", and any that go with it."""
        self.file = file
        self._keys = keys
        self._folder = state_folder / f"default-{hashlib.sha256(bytes(file.resolve())).hexdigest()[:16]}"
        self._turn = FileLock(self._folder / "turn.lock", timeout=_PATIENCE_SECONDS)
        self._own_choice_file = self._folder / "own.json"
        self._own_content = b""  # of the settings, when they last held the user's own choice

    @contextlib.contextmanager
    def taking_part(self, local_models: list[str]) -> Iterator[None]:
        """Notes the user's default as it is now, and then has these models count as local until the block ends."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        models_file = self._folder / f"{secrets.token_hex(8)}.models"
        with FileLock(models_file.with_suffix(".alive")):
            with self._turn:
                self._forget_ended_launches()
                with contextlib.suppress(OSError, ValueError):  # the watcher reports it, and tries again
                    self.keep_own_default()
                models_file.write_text(json.dumps(local_models))
            yield
        with self._turn:
            self._forget_ended_launches()

    def read(self) -> bytes:
        """Gives the content of the settings file, which is empty if there is none."""
        try:
            return self.file.read_bytes()
        except FileNotFoundError:
            return b""

    def keep_own_default(self, expected_content: bytes | None = None) -> None:
        """Undoes a local default, or notes any other as the user's own. Raises OSError or ValueError.

        It does nothing if the file no longer has `expected_content`: somebody is writing it.
        """
        with self._turn:
            content = self.read()
            if expected_content not in (None, content):
                return
            settings = settings_file.parse(self.file, content)
            own_choice = self._own_choice()
            model = settings.get("model")
            if model != own_choice["model"] and model in self._local_models():
                settings_file.replace_if_unchanged(self.file, content, self._restored(content, own_choice))
            else:
                self._own_content = content
                self._own_choice_file.write_text(
                    json.dumps({key: settings.get(key) for key in self._keys}, default=str)
                )

    def _restored(self, content: bytes, own_choice: Settings) -> bytes:
        """Gives `content` with the user's choice: in the user's own layout, if the agent changed nothing else."""
        restored = settings_file.edited(self.file, content, own_choice)
        if self.file.suffix == ".toml" or not self._own_content:  # an edit of a comment would go unnoticed
            return restored
        is_as_before = settings_file.parse(self.file, restored) == settings_file.parse(self.file, self._own_content)
        return self._own_content if is_as_before else restored

    def _own_choice(self) -> Settings:
        """Gives the user's value for each key, or None where the user has none."""
        try:
            return dict(json.loads(self._own_choice_file.read_bytes()))
        except (FileNotFoundError, ValueError):
            return dict.fromkeys(self._keys)

    def _local_models(self) -> list[str]:
        return [model for file in self._folder.glob("*.models") for model in json.loads(file.read_bytes())]

    def _forget_ended_launches(self) -> None:
        for models_file in list(self._folder.glob("*.models")):
            alive_file = models_file.with_suffix(".alive")
            with contextlib.suppress(Timeout):
                with FileLock(alive_file, blocking=False):
                    models_file.unlink()
                alive_file.unlink(missing_ok=True)
