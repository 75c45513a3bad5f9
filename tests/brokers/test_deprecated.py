"""The released names of renamed classes and methods still work."""

import pytest

from geowatch import brokers

RENAMED = [
    (brokers.Broker, "logs", "watermarks"),
    (brokers.Broker, "relay", "group_consumer"),
    (brokers.Broker, "waiting", "head_records"),
    (brokers.Relay, "take", "poll"),
    (brokers.Relay, "hold", "heartbeat"),
    (brokers.Relay, "offer", "produce"),
    (brokers.Relay, "settle", "produce_and_commit"),
    (brokers.Relay, "release", "rewind"),
]


def implementation(base, name, leave_out=None):
    """Instantiate a subclass whose method `name` returns its arguments."""
    methods = dict.fromkeys(base.__abstractmethods__ - {leave_out}, lambda self: None)
    return type("Custom", (base,), methods | {name: lambda self, *args, **options: (args, options)})()


def test_old_class_names_are_the_new_classes():
    assert (brokers.Log, brokers.Need, brokers.Outgoing) == (
        brokers.Watermarks,
        brokers.RequiredAccess,
        brokers.ProducerRecord,
    )
    assert (brokers.Relay, brokers.Run, brokers.Waiting) == (
        brokers.GroupConsumer,
        brokers.FetchResult,
        brokers.HeadRecord,
    )


@pytest.mark.parametrize(("base", "old", "new"), RENAMED)
def test_a_caller_of_an_old_name_reaches_the_new_method_with_a_warning(base, old, new):
    with pytest.warns(DeprecationWarning, match=old):
        assert getattr(implementation(base, new), old)(1, wait=2) == ((1,), {"wait": 2})


@pytest.mark.parametrize(("base", "old", "new"), RENAMED)
def test_a_subclass_that_implements_an_old_name_has_both(base, old, new):
    custom = implementation(base, old, leave_out=new)
    assert getattr(custom, new)(1) == getattr(custom, old)(1) == ((1,), {})
