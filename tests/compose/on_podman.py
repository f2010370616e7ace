"""The project's compose file, brought up for real. `.ci/image` builds the images and runs this; `pytest` does not."""

import json
import os
import shutil
import signal
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

import pytest
import yaml

from tests.compose.podman import PATIENCE, Podman, output_of, wait_for
from tests.live.llama import saying
from tests.support import CHAT, DONE, ROOT, program, read, require_isolation

KEY, ALICES_KEY = "key-of-the-owner", "key-of-alice"
TEAM = {"PROXY_CONFIG": "team.yaml", "ALICE_KEY": ALICES_KEY, "BOB_KEY": "key-of-bob", "SCRIPT_KEY": "key-of-script"}
# It is added to the tests' own network. 0.0.0.0 will not do: netavark 1.4 forwards that as if it were one address.
LAN_ADDRESS = "192.0.2.1"


class Project:
    """A copy of the compose file and deploy/."""

    def __init__(self, podman, folder):
        self.podman, self.folder = podman, folder

    def copy_files(self):
        shutil.copy(ROOT / "docker-compose.yml", self.folder)
        shutil.copytree(ROOT / "deploy", self.folder / "deploy", dirs_exist_ok=True)
        output_of("chmod", "-R", "a+rX", self.folder / "deploy")  # for the image's user, whatever the umask

    def compose(self, *arguments):
        env = {"DOCKER_HOST": self.podman.address, "HOME": str(self.folder), "COMPOSE_PROJECT_NAME": "think"}
        return output_of(program("docker-compose"), *arguments, env=env, cwd=self.folder)

    def start(self, **variables):
        """Starts it with these in .env; with none, there is no such file."""
        (file := self.folder / ".env").unlink(missing_ok=True)
        if variables:
            lines = "".join(f"{name}={value}\n" for name, value in variables.items())
            file.write_text((ROOT / ".env.example").read_text() + lines)
        self.compose("up", "--detach", "--no-build", "--pull", "never")

    def up(self, **variables):
        self.start(**variables)
        wait_for(lambda: self.state("proxy")["Health"]["Status"] == "healthy")
        wait_for(lambda: answer(variables.get("PROXY_KEY"), host=variables.get("PUBLISH_ON", "127.0.0.1")) == "Hello")

    def edit(self, name, change):
        """Changes a config by a rename, as editors do."""
        file, draft = self.folder / "deploy/config" / name, self.folder / "deploy/config/draft"
        draft.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | change))
        draft.chmod(0o644)
        draft.replace(file)

    def inspect(self, service):
        return json.loads(self.podman.run("container", "inspect", f"think-{service}-1"))[0]

    def state(self, service):
        return self.inspect(service)["State"]

    def log(self, service="proxy"):
        return self.podman.attempt("logs", f"think-{service}-1").stderr


def ask(key=None, text="Hello", host="127.0.0.1"):
    """Opens a stream in which the model says the text."""
    body = {"model": "tiny", "stream": True, "messages": [{"role": "user", "content": "Hi"}]} | saying(text)
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    request = urllib.request.Request(f"http://{host}:8081{CHAT}", json.dumps(body).encode(), headers)
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE)


def answer(*arguments, **options):
    """The reply's text, or the status of an error, or None if nothing answers."""
    try:
        with ask(*arguments, **options) as response:
            return read(response.read()).content
    except urllib.error.HTTPError as error:
        return error.code
    except (OSError, HTTPException):
        return None


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    require_isolation()
    output_of("ip", "address", "add", LAN_ADDRESS, "dev", "lo")
    with Podman(os.environ["IMAGE_STORE"], tmp_path_factory.mktemp("podman")) as podman:
        podman.add_llama_image(yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["llama"]["image"])
        podman.run("tag", "localhost/think-proxy", "docker.io/library/think-proxy")  # Compose's PROJECT-SERVICE
        yield Project(podman, tmp_path_factory.mktemp("project"))


@pytest.fixture
def project(shared_project):
    """Each test has the shipped configs. Its .env is its own, so `up` makes it a new proxy, as it would for a user."""
    shared_project.copy_files()
    yield shared_project
    print(shared_project.log("llama"), shared_project.log())  # shown if the test has failed


def test_with_no_env_file_it_answers_on_loopback_and_follows_its_config(project):
    project.up()
    assert answer(host=LAN_ADDRESS) is None
    assert answer(text="Well. Answer: Paris") == "Well. Answer: Paris"
    project.edit("config.yaml", {"defaults": {"start_strings": "Answer: "}})
    wait_for(lambda: "config reloaded" in project.log())
    assert answer(text="Well. Answer: Paris") == "Paris"
    assert "listening; " in project.log() and "beyond loopback" not in project.log()


def test_a_team_is_served_beyond_loopback_and_outlasts_a_restart_of_the_model(project):
    project.up(PROXY_KEY=KEY, PUBLISH_ON=LAN_ADDRESS, **TEAM)
    assert [answer(key, host=LAN_ADDRESS) for key in (KEY, ALICES_KEY, "wrong", None)] == ["Hello", "Hello", 401, 401]
    assert "key-of" not in json.dumps(project.inspect("llama")) + project.log()

    before = {service: project.state(service)["StartedAt"] for service in ("llama", "proxy")}
    project.compose("restart", "--no-deps", "llama")
    wait_for(lambda: answer(ALICES_KEY, host=LAN_ADDRESS) == "Hello")
    assert [service for service in before if project.state(service)["StartedAt"] != before[service]] == ["llama"]


def test_a_key_in_the_env_file_locks_it_and_a_stop_loses_nothing_of_a_stream(project):
    project.up(PROXY_KEY=KEY)
    assert answer() == 401
    text, model = " ".join(map(str, range(1000))), project.state("llama")["Pid"]
    with ask(KEY, text) as response, ThreadPoolExecutor() as background:
        start = response.readline()
        os.kill(model, signal.SIGSTOP)  # so that the stream lasts until the proxy is told to stop
        try:
            stopping = background.submit(project.compose, "stop")
            line = wait_for(lambda: next((one for one in project.log().splitlines() if "shutting down" in one), None))
        finally:
            os.kill(model, signal.SIGCONT)
        whole = start + response.read()
        stopping.result()
    assert json.loads(line)["open_requests"]
    assert read(whole).content == text and whole.endswith(DONE)
    assert project.state("proxy")["ExitCode"] == 0


def test_beyond_loopback_with_no_key_it_refuses_to_start(project):
    project.start(PUBLISH_ON="0.0.0.0")
    wait_for(lambda: "set PROXY_KEY in .env" in project.log())
    assert "listening" not in project.log()
