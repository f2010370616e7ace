"""Makes the config's JSON Schema from its types: `python -m tests.config.json_schema > config.schema.json`."""

import json

from pydantic.json_schema import GenerateJsonSchema

from proxy.config.schema import Config, StatedModel, Upstream

VARIABLE = {"type": "string", "pattern": r"\$\{"}
YES_OR_NO = {"enum": [True, False, "yes", "no", "on", "off"]}
# What a section or a key may also be written as.
SHORT_FORMS = {Upstream: {"type": "string"}, StatedModel: {"type": "string"}}
OTHER_SPELLINGS = {
    "think": YES_OR_NO,
    "opened": YES_OR_NO,
    "reasoning": YES_OR_NO,
    "reasoning_budget": {"const": "none"},
}


def either(*schemas):
    return {"anyOf": [one for schema in schemas for one in (schema["anyOf"] if set(schema) == {"anyOf"} else [schema])]}


class AsPeopleWriteIt(GenerateJsonSchema):
    def field_title_should_be_set(self, schema):
        return False

    def list_schema(self, schema):
        listed = super().list_schema(schema)
        return either(listed, listed["items"])

    def tuple_schema(self, schema):
        listed = super().tuple_schema(schema)
        return either(listed, listed["items"]) if "items" in listed else listed

    def bool_schema(self, schema):
        return either(YES_OR_NO, VARIABLE)

    def int_schema(self, schema):
        return either(super().int_schema(schema), VARIABLE)

    def float_schema(self, schema):
        return either(super().float_schema(schema), VARIABLE)

    def literal_schema(self, schema):
        return either(super().literal_schema(schema), VARIABLE)

    def model_schema(self, schema):
        section = super().model_schema(schema)
        section.pop("required", None)  # a flag may give the URL
        for key, one in section["properties"].items():
            default = one.pop("default", None)
            spellings = [one, {"type": "null"}] + ([OTHER_SPELLINGS[key]] if key in OTHER_SPELLINGS else [])
            section["properties"][key] = either(*spellings)
            section["properties"][key] |= {"default": default} if isinstance(default, str | int | float) else {}
        return either(section, SHORT_FORMS[schema["cls"]]) if schema["cls"] in SHORT_FORMS else section


def json_schema():
    schema = Config.model_json_schema(schema_generator=AsPeopleWriteIt)
    schema["properties"]["routes"]["anyOf"].remove(
        {"$ref": "#/$defs/Route"}
    )  # the one list that one item is not short for
    return {"$schema": AsPeopleWriteIt.schema_dialect} | schema | {"title": "think-proxy's config"}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
