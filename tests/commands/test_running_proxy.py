"""`launch --proxy` and `setup --proxy`, with a script in the agent's place."""

import asyncio
import json
import ssl
import sys

import pytest
from aiohttp import web

from proxy.cli import main
from proxy.commands.running_proxy import proxy_address
from tests.commands.test_launch import home  # noqa: F401
from tests.launching import user_environment
from tests.support import free_port, program, run, think_proxy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the agents are scripts")

KEY = "ANNS-KEY"
KEYS = {"auth": {"api_keys": ["OWNERS-KEY"]}, "profiles": {"ann": {"api_keys": [KEY]}}}
HEALTHY = {"status": "ok"}
OFFER = {"models": [{"name": "m", "context": 65536}], "needs_key": True}


@pytest.fixture
def as_ann(home):  # noqa: F811
    def start(*arguments, key=KEY, **variables):
        environment = user_environment(home, **variables, **({"THINK_PROXY_KEY": key} if key else {}))
        return think_proxy(*arguments, env=environment, cwd=home)

    return start


@pytest.fixture
async def team(serve):
    return str((await serve(**KEYS)).make_url(""))


@pytest.fixture
def lookalike(upstream):
    """A scripted server with a proxy's pages."""
    upstream.pages |= {"/_proxy/health": HEALTHY, "/_proxy/models": OFFER}
    return upstream


def refusal(result):
    assert (result.returncode, result.stdout) == (1, "") and result.stderr.count("\n") == 1, result.stderr
    assert KEY not in result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("url", "address"),
    [
        pytest.param("gpu:8081", "http://gpu:8081", id="no scheme"),
        pytest.param("HTTPS://gpu/", "https://gpu", id="https and a slash"),
        pytest.param("https://gpu/llm/v1/", "https://gpu/llm", id="a path and v1"),
        pytest.param("[::1]:8081/p/ann/v1", "http://[::1]:8081/p/ann", id="a profile"),
        pytest.param("v1", "http://v1", id="a host named v1"),
    ],
)
def test_the_forms_of_an_address(url, address):
    assert proxy_address(url) == address


@pytest.mark.parametrize("command", ["launch", "setup"])
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        pytest.param(["--upstream", "u", "--config", "c"], "leave out --config, --upstream", id="upstream and config"),
        pytest.param(["--port", "0"], "leave out --port", id="port"),
        pytest.param(["--inspector"], "leave out --inspector", id="inspector"),
        pytest.param(["--stop", ""], "leave out --stop", id="a rule"),
        pytest.param(["--proxy", ""], "must be an http or https address", id="an empty address"),
        pytest.param(["--proxy", f"ann:{KEY}@localhost"], "put the key in THINK_PROXY_KEY", id="a password"),
    ],
)
def test_flags_that_are_refused(command, flags, said, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([command, "claude", "--proxy", "localhost:1", *flags])
    error = capsys.readouterr().err
    assert said in error and KEY not in error


@pytest.mark.parametrize("ending", ["", "/p/ann/v1"], ids=["plain", "with a profile"])
async def test_the_agent_talks_to_the_running_proxy(as_ann, team, upstream, ending):
    elsewhere = f"http://127.0.0.1:{free_port()}"
    ignored = {"THINK_PROXY_CONFIG": "absent.yaml", "THINK_PROXY_UPSTREAM": elsewhere, "http_proxy": elsewhere}
    do = "print(os.environ['COPILOT_PROVIDER_BASE_URL'], chat()); sys.exit(7)"
    result = await as_ann("launch", "copilot", "--proxy", team + ending, key=f"{KEY}\n", DO=do, **ignored)
    address = team + ending.removesuffix("/v1")
    assert result.stderr == f"think-proxy: Copilot gets m, with a context of 65,536 tokens. Proxy: {address}\n"
    assert (result.returncode, result.stdout) == (7, f"{address}/v1 Hi\n") and KEY not in str(upstream.requests)


async def test_a_proxy_without_keys_needs_none(as_ann, serve):
    result = await as_ann("launch", "copilot", "--proxy", (await serve()).make_url("/"), key=None, DO="print(chat())")
    assert result.stdout == "Hi\n", result.stderr


@pytest.mark.parametrize("agent", ["claude", "codex", "copilot", "opencode"])
async def test_the_key_is_in_no_argument_and_stays_in_no_file(as_ann, team, tmp_path, agent):
    arguments, variables = json.loads((await as_ann("launch", agent, "--proxy", team)).stdout)
    assert variables["THINK_PROXY_KEY"] == KEY and KEY not in str(arguments)
    files = list(tmp_path.glob(".local/state/think-proxy/launch-*/*"))
    assert files and not [file for file in files if KEY in file.read_text()]


@pytest.mark.parametrize(
    ("command", "key", "ending", "said"),
    [
        pytest.param("launch", None, "", "needs a key. Put yours in THINK_PROXY_KEY", id="no key"),
        pytest.param("launch", f"{KEY}x", "", "refuses the key in THINK_PROXY_KEY", id="a wrong key"),
        pytest.param("setup", f"{KEY}x", "", "refuses the key in THINK_PROXY_KEY", id="a wrong key for setup"),
        pytest.param("launch", f"{KEY}\nx", "", "holds a line break", id="two lines"),
        pytest.param("launch", KEY, "/p/absent/v1", "absent", id="an unknown profile"),
        pytest.param("launch", KEY, "/wrong", "is no think-proxy", id="a wrong path"),
    ],
)
async def test_what_the_proxy_refuses_is_said_before_the_start(as_ann, team, command, key, ending, said):
    assert said in refusal(await as_ann(command, "claude", "--proxy", team + ending, key=key))


@pytest.mark.parametrize("command", ["launch", "setup"])
async def test_an_address_without_a_proxy_gets_no_key(as_ann, upstream, command):
    assert "nothing accepts" in refusal(await as_ann(command, "claude", "--proxy", f"127.0.0.1:{free_port()}"))
    assert "is no think-proxy" in refusal(await as_ann(command, "claude", "--proxy", upstream.url))
    assert KEY not in str(upstream.requests)


@pytest.mark.parametrize("page", ["/_proxy/health", "/v1/models", "/_proxy/models"], ids=["health", "key", "models"])
async def test_no_redirect_is_followed(as_ann, lookalike, new_upstream, page):
    elsewhere = await new_upstream()

    async def redirect(_):
        return web.Response(status=307, headers={"Location": elsewhere.url})

    lookalike.pages[page] = redirect
    assert f"redirects to {elsewhere.url}" in refusal(await as_ann("launch", "claude", "--proxy", lookalike.url))
    assert not elsewhere.requests


async def test_an_upstream_that_is_too_busy_to_list_its_models_stops_no_launch(as_ann, lookalike):
    lookalike.pages["/v1/models"] = lambda _: asyncio.Event().wait()
    assert (await as_ann("launch", "copilot", "--proxy", lookalike.url)).returncode == 0


async def test_an_error_that_repeats_the_key_is_masked(as_ann, lookalike):
    async def repeat(request):
        return web.Response(status=500, text=request.headers["Authorization"])

    lookalike.pages["/_proxy/models"] = repeat
    assert "500: Bearer ***" in refusal(await as_ann("launch", "claude", "--proxy", lookalike.url))


async def test_the_choice_of_a_model_and_a_context_that_is_not_raised(as_ann, lookalike):
    models = [{"name": "a"}, {"name": "b", "context": 4096, "server_name": "ollama"}]
    lookalike.pages["/_proxy/models"] = OFFER | {"models": models}
    start = ["launch", "claude", "--proxy", lookalike.url]
    assert "--model NAME: a, b" in refusal(await as_ann(*start))
    assert "4,096 tokens, too small for Claude Code" in refusal(await as_ann(*start, "--model", "b"))


async def test_an_upstream_that_is_a_proxy_points_to_the_flag(as_ann, team):
    assert f"give --proxy {team} in place" in refusal(await as_ann("launch", "claude", "--upstream", f"{team}/v1"))


async def test_setup_sends_the_key_to_the_proxy_on_its_port(as_ann, lookalike):
    await as_ann("setup", "codex", "--port", lookalike.url.rpartition(":")[2])
    (asked,) = [request for request in lookalike.requests if request.target == "/_proxy/models"]
    assert asked.headers["Authorization"] == f"Bearer {KEY}"


async def test_setup_does_without_a_key(as_ann, team):
    result = await as_ann("setup", "opencode", "--proxy", team, key=None)
    assert f'"{team}/v1"' in result.stdout and "THINK_PROXY_KEY is not set" in result.stderr


async def test_setup_of_vs_code_over_https_with_a_path_and_a_profile(as_ann, serve, aiohttp_raw_server, tmp_path):
    certificate, private = tmp_path / "certificate.pem", tmp_path / "private.pem"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", private, "-out", certificate]
    await run(program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names, *files)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, private)
    proxy = (await serve(**KEYS)).proxy

    async def gateway(request):
        assert request.path.startswith("/llm/")
        return await proxy.handle(request.clone(rel_url=request.path.removeprefix("/llm")))

    address = f"https://127.0.0.1:{(await aiohttp_raw_server(gateway, ssl=context)).port}/llm"
    setup = ["setup", "vscode", "--proxy", f"{address}/p/ann/v1"]
    assert "set SSL_CERT_FILE" in refusal(await as_ann(*setup))
    result = await as_ann(*setup, SSL_CERT_FILE=str(certificate))
    urls = [model["url"] for model in json.loads(result.stdout)[0]["models"]]
    assert urls == [f"{address}/p/{profile}/v1/chat/completions" for profile in ("ann", "no-thinking")]
    assert KEY not in result.stdout + result.stderr
