from tests.support.processes import run

# The sidecar's threads both ask at its start, while protobuf is still being imported.
RACE = """
from concurrent.futures import ThreadPoolExecutor
from probe_proto.messages import message

with ThreadPoolExecutor(2) as threads:
    classes = list(threads.map(message, ["Upload", "Hello"]))
print(classes[0](hello=classes[1](rank=7)).hello.rank)
"""


def test_threads_that_ask_at_once_get_classes_that_fit_together():
    assert run("python", "-c", RACE).stdout == "7\n"
