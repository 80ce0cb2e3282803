"""JSON Schemas of many shapes, for structured output."""

STRING, INTEGER, NUMBER = ({"type": name} for name in ("string", "integer", "number"))
BOOLEAN, NULL = {"type": "boolean"}, {"type": "null"}


def record(required=None, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties) if required is None else required,
        "additionalProperties": False,
    }


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


FORMATS = "date", "time", "date-time", "duration", "ipv4", "ipv6", "uuid"
SCHEMAS = [
    STRING,
    INTEGER,
    NUMBER,
    BOOLEAN,
    NULL,
    {"type": ["string", "null"]},
    STRING | {"minLength": 3, "maxLength": 5},
    STRING | {"maxLength": 0},
    STRING | {"pattern": "^[A-Z]{2}-[0-9]{4}$"},
    STRING | {"pattern": "^(red|green)( and blue)?$"},
    *(STRING | {"format": name} for name in FORMATS),
    INTEGER | {"minimum": -5, "maximum": 5},
    INTEGER | {"exclusiveMinimum": 99, "exclusiveMaximum": 102},
    INTEGER | {"multipleOf": 7, "minimum": 1, "maximum": 999},
    NUMBER | {"minimum": 0.25, "maximum": 0.5},
    NUMBER | {"maximum": -1000},
    {"const": 7},
    {"const": {"안녕": ["🙂", None]}},
    {"const": 'a "quote", a \\ and a\nline'},
    {"const": "<|im_end|>"},
    {"enum": ["a", "ab", "abc"]},
    {"enum": [1, "1", True, None, [1]]},
    array(BOOLEAN),
    array(INTEGER, minItems=2, maxItems=4),
    array(STRING, maxItems=0),
    array(array(NULL, minItems=1, maxItems=2), minItems=2, maxItems=2),
    array(False, prefixItems=[STRING, INTEGER, BOOLEAN], minItems=3),
    array(record(id=INTEGER, tag=STRING), minItems=1, maxItems=3),
    record(),
    record(when=STRING | {"format": "date"}, scores=array(NUMBER, maxItems=2)),
    {"type": "object", "required": ["unlisted"], "additionalProperties": INTEGER},
    record(name=STRING, age=INTEGER | {"minimum": 0, "maximum": 130}),
    record(["b"], a=NULL, b=BOOLEAN, c=NULL),
    record([], a=BOOLEAN, b=BOOLEAN),
    record(a=record(b=record(c=record(d=BOOLEAN)))),
    record(**{"a b": NULL, "": NULL, "é/中": BOOLEAN}),
    record(**{f"field_{index}": BOOLEAN for index in range(8)}),
    record(unit={"enum": ["C", "F"], "description": "/* %json */", "default": "C"}),
    {"type": "object", "additionalProperties": BOOLEAN, "minProperties": 1, "maxProperties": 2},
    {"type": "object", "patternProperties": {"^x[0-9]$": NULL}, "additionalProperties": False},
    {"anyOf": [INTEGER, array(STRING, maxItems=2), record(ok=BOOLEAN)]},
    {"oneOf": [record(kind={"const": "cat"}, lives=INTEGER), record(kind={"const": "dog"})]},
    {"allOf": [INTEGER | {"minimum": 10}, {"maximum": 12}]},
    {"$defs": {"x": record(x=BOOLEAN)}} | record(a={"$ref": "#/$defs/x"}, b={"$ref": "#/$defs/x"}),
    record(value=BOOLEAN, next={"anyOf": [NULL, {"$ref": "#"}]}),
]
