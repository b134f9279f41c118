import sys

from tests.stacks.programs import need_reader, report, unedited


def test_spans_shorter_than_the_interval_get_their_own_stacks(job):
    need_reader()
    code = """
        from instrument import configure, profile
        def forward(): time.sleep(0.008)
        def backward(): time.sleep(0.008)
        configure(stack_interval="30ms")
        while not (seen("forward") and seen("backward")):
            for _ in range(100):
                with profile("forward"): forward()
                with profile("backward"): backward()
    """
    job.command([sys.executable, unedited(job, code)])
    right = wrong = 0
    for row in report(job)["spans"]:
        times = {each["name"]: each["self_time"] for each in row["functions"]}
        right += times.pop(row["path"][-1], 0)
        wrong += times.get("forward", 0) + times.get("backward", 0)
    assert wrong < right / 3
