"""Teaches Schemathesis to send JSON Lines."""

import json

import schemathesis

SAMPLE = [{"problem": {"task_id": 1, "tests": ""}}, {"sample": {"task_id": 1, "completion": ""}}]


@schemathesis.serializer("application/x-ndjson")
def write(_, line):
    """Puts a whole job after the generated line, so that generated options get past the first check."""
    return "\n".join(map(json.dumps, [line, *SAMPLE])).encode()
