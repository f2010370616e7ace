"""Logs what replies teach about models, with the setting that would spare the first reply."""

from proxy.config.routing import Router, Routing
from proxy.observe.advice import advice_for_opened_block
from proxy.observe.log import log
from proxy.observe.record import Record

_OPENED = "a reply had a closing tag that nothing opened; if the chat template opens the block, this mends it"
_CHANGED = "a reply changed what is believed about the model's think block"

_MOST_MODELS = 1000


class LearningLog:
    def __init__(self) -> None:
        self._advised_models: set[str] = set()

    def report(self, record: Record, router: Router, routing: Routing, path: str) -> None:
        tally, model = record.tally, routing.model[:200]
        if not (record.upstream and tally.belief and (tally.unopened_tag or tally.belief_changes)):
            return
        advice = advice_for_opened_block(
            router, record.upstream, routing.model, profile=record.profile, alias_route=routing.alias_route, path=path
        )
        about = {"id": record.id, "model": model, "upstream": record.upstream}
        for change in tally.belief_changes:
            fields = (
                about
                | (change.situation._asdict() if change.situation else {})
                | {"belief": change.now, "was": change.was}
            )
            if change.now == "opened" and advice.one_line:
                log.warning(_OPENED, **fields, tag=tally.unopened_tag, setting=advice.one_line)
            else:
                log.info(_CHANGED, **fields)
        # Where the config has fixed the belief, nothing changes. The advice is then given once for each model.
        is_news = model not in self._advised_models and len(self._advised_models) < _MOST_MODELS
        if tally.belief_is_fixed and tally.unopened_tag and advice.one_line and is_news:
            self._advised_models.add(model)
            log.warning(_OPENED, **about, tag=tally.unopened_tag, setting=advice.one_line)
