import re

from reslens.core.progress import showing_progress


def test_lines_follow_the_hosts_at_once_and_wait_for_the_first_replica(capsys):
    with showing_progress() as progress:
        for done, replicas, hosts in [(0, 0, 0), (0, 1, 1), (2, 1, 1), (4, 3, 2), (5, 0, 0)]:
            progress.replicas(replicas, hosts)
            progress.count(done, 9)
    lines = re.sub(r"[\d,.]+/s, \S+ left", "RATE", capsys.readouterr().err).splitlines()
    assert lines == [
        "0/9 examples, 1 replica on 1 host",
        "4/9 examples, RATE, 3 replicas on 2 hosts",
        "5/9 examples, no replica",
    ]
