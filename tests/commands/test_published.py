"""What Compose tells the proxy: the owner's key, and the address at which the port is published."""

import aiohttp
import pytest

from tests.support import CHAT, HI, environment, require_isolation, think_proxy, until

EVERYWHERE = {"THINK_PROXY_PUBLISHED_ON": "0.0.0.0"}


async def status(proxy, key):
    async with aiohttp.ClientSession(proxy.url, headers={"X-Api-Key": key}) as client:
        return (await client.post(CHAT, json=HI)).status


@pytest.mark.parametrize(
    ("auth", "files_key"),
    [
        pytest.param({}, 401, id="the file has none"),
        pytest.param({"api_keys": "file"}, 200, id="it has one"),
        pytest.param({"api_keys": ["file"]}, 200, id="it has a list"),
    ],
)
async def test_the_owners_key_joins_those_of_the_file(command, upstream, auth, files_key):
    env = EVERYWHERE | {"THINK_PROXY_OWNER_KEY": "owner"}
    proxy = command("--upstream", upstream.url, config={"auth": auth}, env=env)
    assert [await status(proxy, key) for key in ("owner", "file", "wrong")] == [200, files_key, 401]


@pytest.mark.parametrize(
    ("env", "config", "message"),
    [
        pytest.param(EVERYWHERE | {"THINK_PROXY_OWNER_KEY": ""}, "", "set PROXY_KEY in .env", id="an empty key"),
        pytest.param(
            {"THINK_PROXY_PUBLISHED_ON": "::"},
            "profiles: {a: {api_keys: k}}",
            "set PROXY_KEY in .env",
            id="only a profile's key",
        ),
        pytest.param(
            {"THINK_PROXY_PUBLISHED_ON": "box"},
            "",
            "THINK_PROXY_PUBLISHED_ON: must be an IP address",
            id="a name for an address",
        ),
        pytest.param(
            {"THINK_PROXY_OWNER_KEY": " "}, "", "THINK_PROXY_OWNER_KEY: must not be empty", id="a key of one space"
        ),
    ],
)
async def test_it_refuses_to_start(tmp_path, env, config, message):
    require_isolation()
    (tmp_path / "config.yaml").write_text(config)
    result = await think_proxy("--config", tmp_path / "config.yaml", env=environment(**env))
    assert result.returncode == 2 and message in result.stderr


async def test_a_reload_cannot_remove_the_last_key(command, upstream):
    proxy = command("--upstream", upstream.url, config={"auth": {"api_keys": "k"}}, env=EVERYWHERE)
    proxy.write({"auth": {}})
    (line,) = await until(lambda: proxy.log("the config was not reloaded"))
    assert "beyond loopback" in line["problems"][0]
    assert await status(proxy, "wrong") == 401


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
async def test_no_warning_when_published_on_loopback(command, upstream, address):
    require_isolation()
    proxy = command("--host", "0.0.0.0", "--upstream", upstream.url, env={"THINK_PROXY_PUBLISHED_ON": address})
    assert await status(proxy, "any") == 200
    await proxy.stop()
    assert proxy.log("listening; ") and not proxy.log("listening beyond loopback")
