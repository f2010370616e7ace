"""All that the proxy keeps about its upstreams from one request to the next."""

from proxy.config.schema import Config
from proxy.observe.metrics import Metrics
from proxy.upstream.catalog import Catalog
from proxy.upstream.choosing import Chooser
from proxy.upstream.pool import Pool
from proxy.upstream.transport import Transport


class Upstreams:
    def __init__(self, metrics: Metrics) -> None:
        self.transport = Transport()
        self.catalog = Catalog(self.transport)
        self.chooser = Chooser(self.catalog)
        self.pool = Pool(metrics)

    def configure(self, config: Config) -> None:
        self.pool.configure(config)
        for upstream in config.upstreams.values():
            if upstream.max_concurrent:  # later it may be too busy to list its models
                self.catalog.refresh(upstream)

    async def close(self) -> None:
        self.catalog.close()
        await self.transport.close()
