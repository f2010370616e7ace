"""Which local models VS Code is given, where an earlier run or the user has chosen some already."""

from typing import NamedTuple

from proxy.agents import vscode
from proxy.agents.base import Served
from proxy.jsonio import Json


class Choices(NamedTuple):
    provider: Json  # for chatLanguageModels.json
    settings: Json  # for settings.json
    local_models: list[str]  # each way in which a setting can name one, even if it is no longer served


def choices(served: Served, earlier_ids: list[str], earlier_settings: Json, *, has_chosen_default: bool) -> Choices:
    """An earlier choice stays while its model is served, unless a flag makes another.

    Titles that went to the default model follow `--model`, since a second model can evict the first.
    """
    earlier_default = earlier_settings[vscode.DEFAULT_SETTING]
    if not has_chosen_default:
        served = served._replace(models=sorted(served.models, key=lambda model: model.name != earlier_default))
    settings = vscode.settings(served)
    provider = vscode.provider(served, earlier_ids)
    ids = [entry["id"] for entry in provider["models"]]
    for key in vscode.TITLE_SETTINGS:
        earlier = earlier_settings[key]
        is_served = earlier in map(vscode.with_vendor, ids)
        went_to_the_default = earlier == vscode.with_vendor(f"{earlier_default}{vscode.NO_THINKING_SUFFIX}")
        if is_served and not (served.small or went_to_the_default):
            settings[key] = earlier
    all_ids = [*ids, *earlier_ids]
    return Choices(provider, settings, [*all_ids, *map(vscode.with_vendor, all_ids)])
