"""People who delete or edit a job's files while it runs."""

import contextlib
import shutil

from tests.support.wire import Connection, ending, negation, step_end


def test_only_that_job_is_concerned_and_its_answer_says_so(shared_server):
    first, rest = negation() + step_end(0, 1), negation(step=1) + ending(2)
    names = ("deleted", "edited", "edited-late", "untouched")
    with contextlib.ExitStack() as stack:
        jobs = {name: stack.enter_context(Connection(shared_server, job=name)) for name in names}
        for connection in jobs.values():
            connection.send(first)
            connection.await_offset(len(first))
        jobs["edited-late"].send(rest[: -len(ending(2))], len(first))
        jobs["edited-late"].await_offset(len(first + rest) - len(ending(2)))
        (shared_server.folder / "deleted").rename(moved := shared_server.folder.with_name("moved"))
        shutil.rmtree(moved)
        for name in "edited", "edited-late":
            (path,) = (shared_server.folder / name).glob("accuracy_checking_details_*")
            path.write_bytes(path.read_bytes().replace(b"pass", b"pass, I have looked"))
        for connection in jobs.values():
            connection.send(rest, len(first))
            connection.finish(len(first + rest))

    for name, steps in zip(names, (["1"], ["1"], [], ["0", "1"]), strict=True):
        job = shared_server.job(name)
        assert [row["Step"] for row in job.details()] == steps
        assert job.summary["counts"]["pass"] == 2
        assert job.summary["answer"]["status"] == (0 if name == "untouched" else 3)
    assert "removed while the job ran" in shared_server.job("deleted").summary["gaps"][0]
    (copy,) = (shared_server.folder / "edited").glob("edited1_*")
    assert b"I have looked" in copy.read_bytes()
    assert f"in {shared_server.folder / 'edited'}, accuracy_checking_d" in shared_server.output
