"""Picks findings out of a report in its JSON form."""

MIB = 1 << 20


def rank(report, number, attempt=None):
    (found,) = [
        each
        for each in report["findings"]
        if (each["role"], each["rank"]) == ("rank", number) and attempt in (None, each["attempt"])
    ]
    return found


def launcher(report):
    (found,) = [each for each in report["findings"] if each["role"] == "launcher"]
    return found


def subject(report):
    (found,) = [each for each in report["findings"] if each["id"] == report["subject"]]
    return found


def root_cause(report, cause, pid):
    root = report["root_cause"]
    summaries = [each["summary"] for each in report["findings"]]
    assert root and (root["cause"], root["pid"]) == (cause, pid), summaries
    assert root["caused_by"] is None
    return root


def assert_follows_root(report, finding):
    assert finding["cause"] in ("peer_lost", "launcher_teardown"), finding["summary"]
    assert finding["caused_by"] == report["root_cause"]["id"]
