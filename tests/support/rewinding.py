"""Compares what rewound processes give with what fresh cells give."""

import re

from .grading import Job, samples_of

ECHO_CASES = ["1", "22", "333"]


def rewound_cases(server, row):
    """Returns how many of a sample's cases were rewound, and checks that its receipt names the control."""
    receipt = server.get(f"/receipts/{row['receipt_id']}").json
    count = receipt["judgement"]["rewound"]
    assert any("rewind" in names for names in receipt["enforced"].values()) == (count > 0)
    return count


def graded_both_ways(server, problem, codes, **options):
    """Returns the rows for these samples by default, and with a fresh cell for each case."""
    samples = samples_of(problem, *codes)
    return [Job(server, [problem], samples, **options, **more).rows() for more in ({}, {"isolate": "cell"})]


def comparable(row):
    """Returns a row without what differs between any two runs."""
    kept = {name: value for name, value in row.items() if name not in ("usage", "receipt_id")}
    return re.sub(r"0x[0-9a-f]{8,}", "ADDRESS", repr(kept))


def assert_same_rows(rewound, fresh):
    """Asserts that the rows are equal, and that their peak memory is within a few MiB or a fifth."""
    for ours, theirs in zip(rewound, fresh, strict=True):
        assert comparable(ours) == comparable(theirs), f"\n{ours}\n{theirs}"
        if ours["verdict"] != "memory_limit":
            low, high = sorted(row["usage"]["peak_memory_bytes"] for row in (ours, theirs))
            assert high <= 1.2 * low + (6 << 20), (ours, theirs)
