"""Running `think-proxy launch`, on pipes or on a pseudo-terminal."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

from tests.support import ROOT, until

LAUNCH = [sys.executable, "-m", "proxy", "launch"]
AWKWARD_ARGUMENTS = ["%OS%", "x&y", "!OS!", "^", "", "a\nb", '{"a": "b c"}', "a b\\", "é模型🙂"]


def npm_shim(target, interpreter=None, flags=""):
    """A batch file with those lines of npm's shims that say what is run."""
    lines, file = [":find_dp0", "SET dp0=%~dp0"], rf'"%dp0%\{target}"'
    if interpreter:
        lines += [rf'  SET "_prog=%dp0%\{interpreter}.exe"', f'  SET "_prog={interpreter}"', "  SET PATHEXT=.EXE"]
    lines += [f'endLocal & "%_prog%" {flags} {file} %*' if interpreter else f"{file}   %*"]
    return "".join(f"{line}\r\n" for line in lines).encode()


def user_environment(home, **variables):
    """Programs in `home`/bin come first."""
    path = f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"
    own = {"PATH": path, "HOME": str(home), "PYTHONPATH": str(ROOT), "TERM": "xterm-256color"}
    if sys.platform == "win32":  # in Git Bash, so that `setup` prints what it does elsewhere
        own |= {"USERPROFILE": str(home), "SYSTEMROOT": os.environ["SYSTEMROOT"], "MSYSTEM": "MINGW64"}
    return own | variables


def processes_of(home):
    """The ids of those that run with this home folder."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"HOME={home}".encode() in (process / "environ").read_bytes().split(b"\0"):
                found.append(int(process.name))
    return found


class Terminal:
    """Runs a command as the only job of a pseudo-terminal."""

    def __init__(self, command, **options):
        import fcntl
        import pty
        import termios

        def as_a_new_terminal_starts_it():
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            for number in (signal.SIGHUP, signal.SIGINT):  # ignored, if the tests run under nohup or in the background
                signal.signal(number, signal.SIG_DFL)

        self._master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (40, 160))
        self.process = subprocess.Popen(
            list(map(str, command)),
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
            start_new_session=True,
            preexec_fn=as_a_new_terminal_starts_it,
            **options,
        )
        os.close(slave)
        os.set_blocking(self._master, False)
        self._output, self._closed = b"", threading.Event()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self):
        while not self._closed.wait(0.01):
            with contextlib.suppress(OSError):
                self._output += os.read(self._master, 65536)
        os.close(self._master)

    @property
    def text(self):
        """Without escape sequences and spaces, since a full-screen program moves the cursor in place of a space."""
        return re.sub(r"\x1b\[[0-9;?<>=]*[a-zA-Z]|\s", "", self._output.decode(errors="replace"))

    async def shows(self, text):
        try:
            await until(lambda: text.replace(" ", "") in self.text, 60)
        except TimeoutError:
            raise AssertionError(f"{text!r} is not in {self.text.replace('─', '')[-900:]!r}") from None

    def type(self, keys):
        os.write(self._master, keys.encode())

    async def status(self):
        await until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def close(self):
        self._closed.set()
        self._reader.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self.process.kill()
        self.process.wait()
