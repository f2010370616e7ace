"""Podman in place of a Docker engine, and a stand-in for llama.cpp's image."""

import json
import os
import re
import shutil
import subprocess
import threading
import time
from pathlib import Path

from tests.live.llama import TEMPLATE, write_model
from tests.support import program

PATIENCE = 120  # seconds; the limit only ends a test that has failed
SETTINGS = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
log_driver = "k8s-file"
[network]
network_backend = "netavark"
network_config_dir = "{folder}/networks"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
"""
# The stand-in has its model, so it must not ask for the one that the compose file names.
LLAMA_COMMAND = [
    *("env", "-u", "LLAMA_ARG_HF_REPO", "MKL_THREADING_LAYER=sequential", "/llama/bin/llama-server", "--threads", "1"),
    *("--model", "/llama/tiny.gguf", "--alias", "tiny", "--chat-template-file", "/llama/chat.jinja"),
]


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.2)
    return result


class Podman:
    def __init__(self, store, folder):
        self.folder = folder
        (folder / "containers.conf").write_text(SETTINGS.format(folder=folder))
        self.address = "unix:///run/podman.sock"
        self._env = {"PATH": os.environ["PATH"], "CONTAINERS_CONF": str(folder / "containers.conf")}
        self._store = ["--storage-driver", "overlay", "--root", f"{store}/storage", "--runroot", f"{store}/run"]
        self._closing = threading.Event()
        self._health_checks = threading.Thread(target=self._check_health, daemon=True)

    def __enter__(self):
        self.run("images")  # sets the store up, before two commands can race for that
        command = [program("podman"), *self._store, "system", "service", "--time", "0", self.address]
        self._service = subprocess.Popen(command, env=self._env, cwd=self.folder)
        wait_for(Path(self.address.removeprefix("unix://")).exists)
        self._health_checks.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._health_checks.join()
        self._service.kill()
        self._service.wait()

    def run(self, *arguments):
        return output_of(program("podman"), *self._store, *arguments, env=self._env, cwd=self.folder)

    def attempt(self, *arguments):
        """Runs a command that may fail, since containers come and go meanwhile."""
        command = ["timeout", "--signal", "KILL", "30", program("podman"), *self._store, *arguments]
        return subprocess.run(command, env=self._env, cwd=self.folder, capture_output=True, text=True)

    def add_llama_image(self, name):
        """Builds it from `base`, this machine's llama-server with its libraries, and the tiny model."""
        buildah = [program("buildah"), *self._store]
        draft = output_of(*buildah, "from", "--pull-never", "localhost/base").strip()
        files = Path(output_of(*buildah, "mount", draft).strip()) / "llama"
        server = Path(program("llama-server")).resolve()
        own = server.parent.parent / "lib"
        linked = [own / library for library in re.findall(r"(\S+) =>", output_of("ldd", server))]
        for_any_cpu = ("core", "sequential", "intel_lp64", "def", "mc3", "avx*")  # MKL loads these as it runs
        loaded = [library for part in for_any_cpu for library in own.glob(f"libmkl_{part}.so.*")]
        for file in filter(Path.exists, [server, *linked, *loaded]):
            (files / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, files / file.parent.name)
        write_model(files / "tiny.gguf")
        (files / "chat.jinja").write_text(TEMPLATE.replace("OPENING", ""))
        output_of(*buildah, "config", "--entrypoint", json.dumps(LLAMA_COMMAND), draft)
        output_of(*buildah, "commit", "--rm", "--format", "docker", draft, name)

    def _check_health(self):
        """Runs the containers' health checks, which Podman leaves to systemd's timers."""
        while not self._closing.wait(1):
            waiting = self.attempt("ps", "--quiet", "--filter", "health=starting", "--filter", "health=unhealthy")
            for container in waiting.stdout.split():
                self.attempt("healthcheck", "run", container)
