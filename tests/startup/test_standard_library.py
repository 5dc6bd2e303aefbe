"""memwatch wraps and replaces nothing in the standard library."""

import pytest

pytestmark = pytest.mark.fresh

# torch comes first, since importing it changes the standard library in ways of its own.
COMPARE = """
import asyncio, concurrent.futures.process, logging, multiprocessing.popen_fork, signal, socket
import subprocess, sys, threading, unittest, warnings
import torch, torch._dynamo

def attributes():
    found = {f"handler of {number}": signal.getsignal(number) for number in signal.valid_signals()}
    for module_name, module in [*sys.modules.items()]:
        if module_name.partition(".")[0] in sys.stdlib_module_names:
            for name, value in [*vars(module).items()]:
                found[f"{module_name}.{name}"] = value
                for member, each in vars(value).items() if isinstance(value, type) else ():
                    found[f"{module_name}.{name}.{member}"] = each
    return found

def is_code(value):
    return callable(value) or hasattr(value, "__get__") or isinstance(value, type(sys))

before = attributes()
import memwatch
assert memwatch.enable()
with memwatch.scope("forward"):
    torch.nn.Linear(8, 8)(torch.ones(8))
after = attributes()
print([
    name for name, value in before.items()
    if after.get(name) is not value and (is_code(value) or is_code(after.get(name)))
])
if __name__ == "__main__":  # a spawned process starts memwatch in another way
    worker = multiprocessing.get_context("spawn").Process()
    worker.start(), worker.join()
"""


@pytest.mark.stand_in
def test_every_function_class_and_signal_handler_stays_the_same_object(python, tmp_path):
    (tmp_path / "compare.py").write_text(COMPARE)
    features = {"TIMELINE": "traces", "REPORT_DIR": "lasting", "DEVICES": "cuda,cpu"}
    variables = {f"MEMWATCH_{name}": value for name, value in features.items()}
    done = python.run("compare.py", MEMWATCH=0, **variables)
    assert (done.stdout, done.stderr) == ("[]\n[]\n", "")
