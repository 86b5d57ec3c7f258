"""The harness for Python samples and their tests. `harness.py` loads these modules, and never runs this file.

Start with a role: `sample_side`, `tests_side`, `shared` or `contest`. The two sides are each a `Peer` on a
link.

    running a sample    styles, livecodebench, report, rehearsal
    reading the tests   usage, plan, flow, purity
    whose names         ownership, standard_names, offers
    running the tests   ledger, runner, unittest_results, pytest_results, eval_guard
    expected values     rewriting, arguments, guards, line_up
    the link            link, peer, operations, permissions
    what crosses it     codec, values, library_values, array_values, objects, exceptions, declarations
    what stays behind   handles, mirrors, operators, comparands, coroutines
    what goes along     surroundings, files, solution_module

The sample controls its whole process, and so every byte that reaches the tests' side. There, no name from the
link is imported or evaluated, and no answer is asked for with the expected value in hand.

A process starts for every sample, so modules import what they seldom need only where they need it.
"""
