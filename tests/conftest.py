from collections import Counter

import pytest
import torch

from stillrun import _C

_C.verify_every_pass()


def register_for_good(operator, name, register=torch.jit._builtins._register_builtin, kept=[]):  # noqa: B006
    """TorchScript knows an operator by its id, and would take a later object there for one that a test withdrew."""
    kept.append(operator)
    register(operator, name)


torch.jit._builtins._register_builtin = register_for_good


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    torch.set_num_threads(1)
    torch.manual_seed(0)


def pytest_terminal_summary(terminalreporter):
    """Adds up the counts that tests record with `record_property(title, {what: count})`."""
    totals = Counter()
    for outcome in ("passed", "skipped"):
        for report in terminalreporter.getreports(outcome):
            for title, counts in getattr(report, "user_properties", ()):
                totals.update({f"{title} {what}": count for what, count in counts.items()})
    for what, count in sorted(totals.items()):
        terminalreporter.write_line(f"{count:7} {what}")
