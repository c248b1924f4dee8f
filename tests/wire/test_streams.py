from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.wire.streams import Incoming, Outgoing


@settings(derandomize=True, max_examples=100)
@given(st.lists(st.tuples(st.sampled_from(["send", "resend", "deliver", "confirm"]), st.integers(0, 9))))
def test_each_message_takes_effect_once_and_in_order_whatever_is_lost_repeated_or_overtaken(events):
    outgoing, incoming, on_the_way, counts, arrived = Outgoing(), Incoming(), [], [0], []
    for event, pick in events:
        if event == "send":
            on_the_way.append((number := outgoing.count, [bytes([number % 256])]))
            outgoing.add(on_the_way[-1][1][0])
        elif event == "resend":
            on_the_way.append((outgoing.first, list(outgoing.unconfirmed)))
        elif event == "deliver" and on_the_way:
            arrived += incoming.take(*on_the_way[pick % len(on_the_way)])
            counts.append(incoming.count)
        else:
            outgoing.confirm(counts[pick % len(counts)])
        assert outgoing.size == len(outgoing.unconfirmed)
        assert outgoing.first <= len(arrived)
    arrived += incoming.take(outgoing.first, list(outgoing.unconfirmed))
    assert arrived == [bytes([number % 256]) for number in range(outgoing.count)]
