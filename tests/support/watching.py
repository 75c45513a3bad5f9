"""Reading an exporter's state in tests."""

from tests.support.waiting import until

QUICK = "[monitor]\ninterval = 0.2\nstall_after = 2\nbehind_after = 0.5\n"


def topic_state(exporter, topic):
    return next(
        (state for state in (exporter.get("/state") or {}).get("topics", ()) if state["topic"] == topic), None
    )


def group_state(exporter, topic, group):
    return next(
        (
            state
            for state in (topic_state(exporter, topic) or {}).get("groups", ())
            if state["group"] == group
        ),
        None,
    )


def await_topic(exporter, topic, condition=bool):
    def reached():
        state = topic_state(exporter, topic)
        return state if state and condition(state) else None

    return until(reached, lambda: str(topic_state(exporter, topic))[:4000], every=0.1)


def await_group(exporter, topic, group, condition=bool):
    def reached():
        state = group_state(exporter, topic, group)
        return state if state and condition(state) else None

    return until(reached, lambda: str(group_state(exporter, topic, group))[:4000], every=0.1)


def await_polls(exporter, count):
    """Returns once so many more polls have succeeded."""
    first = until(lambda: exporter.metric("geowatch_polls_total", outcome="ok"))
    until(lambda: exporter.metric("geowatch_polls_total", outcome="ok") >= first + count, every=0.2)
