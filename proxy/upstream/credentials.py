"""Which key an upstream is sent."""

from collections.abc import Mapping

import msgspec

from proxy.config.schema import Upstream

KEY_HEADERS = ("Authorization", "X-Api-Key")


class Credentials(msgspec.Struct, frozen=True):
    client_keys: Mapping[str, str]  # by header; none of them is one of the proxy's own keys
    may_use_upstream_key: bool  # not so for another site's page that acts without a key

    def headers_for(self, upstream: Upstream) -> Mapping[str, str]:
        if upstream.api_key and self.may_use_upstream_key:
            return {"Authorization": f"Bearer {upstream.api_key}"}
        return self.client_keys


OWN_CREDENTIALS = Credentials({}, may_use_upstream_key=True)  # for what the proxy asks by itself
