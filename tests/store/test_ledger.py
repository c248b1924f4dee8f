"""The ledger frees an object once, with its last holder, in whatever order the news arrives.

A process tells the agent of each hold that it gives another, and of each of its own that it drops. One process's
messages arrive in order, and nothing orders those of different processes.
"""

import random

from shoal.store.ledger import Ledger

MAKER, SECOND, THIRD = PROCESSES = b"a", b"b", b"c"
OBJECT = b"object"
DECLARE = MAKER, 0  # other messages are a holder and a change


def new_ledger():
    freed = []
    return Ledger(lambda object, entry: freed.append(object)), freed


def moves(held, processes, may_pass):
    """What can happen next: who acts, the message that it sends, and who then holds a ref."""
    for actor in dict.fromkeys(held):
        rest = list(held)
        rest.remove(actor)
        yield actor, (actor, -1), tuple(rest)
        for receiver in processes if may_pass else ():
            yield actor, (receiver, 1), (*held, receiver)


def histories(passes, held=(MAKER,), sent=((DECLARE,), (), ())):
    """Every life of a ref that is passed on at most so often, as the messages that each process sends."""
    if not held:
        yield sent
    for actor, message, after in moves(held, PROCESSES, passes):
        longer = tuple((*own, message) if who == actor else own for who, own in zip(PROCESSES, sent, strict=True))
        yield from histories(passes - (message[1] > 0), after, longer)


def arrivals(sent):
    """Every order in which those messages can arrive."""
    if not any(sent):
        yield ()
    for place, own in enumerate(sent):
        if own:
            for rest in arrivals((*sent[:place], own[1:], *sent[place + 1 :])):
                yield own[0], *rest


def assert_freed_by_the_last(messages):
    ledger, freed = new_ledger()
    for holder, change in messages:
        assert not freed, messages
        if change:
            ledger.count(holder, [(OBJECT, change)])
        else:
            ledger.declare(OBJECT, holder)
    assert (freed, ledger.entries, ledger._held) == ([OBJECT], {}, {}), messages


def test_every_order_of_up_to_three_passes_among_three_processes():
    orders = {order for sent in set(histories(3)) for order in arrivals(sent)}
    assert ((SECOND, -1), DECLARE, (SECOND, 1), (MAKER, -1)) in orders  # a release can precede even the declaration
    for order in orders:
        assert_freed_by_the_last(order)


def test_random_orders_of_long_histories():
    processes = [*PROCESSES, b"d", b"e"]
    for seed in range(1000):
        rng, held, passes = random.Random(seed), (MAKER,), 0
        sent = {process: [] for process in processes} | {MAKER: [DECLARE]}
        while held:
            actor, message, held = rng.choice(list(moves(held, rng.sample(processes, 2), passes < 15)))
            sent[actor].append(message)
            passes += message[1] > 0
        turns = [process for process, own in sent.items() for _ in own]
        rng.shuffle(turns)
        assert_freed_by_the_last([sent[process].pop(0) for process in turns])


def test_a_holder_that_is_gone_loses_all_its_holds_and_no_others():
    ledger, freed = new_ledger()
    for object in (b"own", b"shared"):
        ledger.declare(object, MAKER)
    ledger.count(MAKER, [(b"own", 2)])
    ledger.count(SECOND, [(b"shared", 1)])
    ledger.drop_holder(MAKER)
    ledger.drop_holder(THIRD)
    assert freed == [b"own"]
    ledger.drop_holder(SECOND)
    assert (freed, ledger.entries) == ([b"own", b"shared"], {})


def test_a_hold_that_comes_back_in_the_same_message_keeps_the_object():
    ledger, freed = new_ledger()
    ledger.declare(OBJECT, MAKER)
    ledger.count(MAKER, [(OBJECT, -1), (OBJECT, 1)])
    assert freed == [] and ledger.entries[OBJECT].declared


def test_counts_of_an_object_that_is_never_declared_leave_nothing():
    ledger, freed = new_ledger()
    ledger.count(SECOND, [(OBJECT, -1)])
    ledger.count(SECOND, [(OBJECT, 1)])
    assert (freed, ledger.entries) == ([], {})


def test_forgetting_frees_whoever_holds_it():
    ledger, freed = new_ledger()
    for object in (OBJECT, b"other"):
        ledger.declare(object, MAKER)
    ledger.count(SECOND, [(OBJECT, 3)])
    ledger.count(THIRD, [(OBJECT, -1)])
    ledger.forget([OBJECT, b"unknown"])
    assert (freed, list(ledger.entries)) == ([OBJECT], [b"other"])


def test_values_that_pin_each_other_are_freed_to_any_depth():
    freed = []

    def on_free(object, entry):
        freed.append(object)
        ledger.count(object, [(pin, -1) for pin in entry.pins])

    ledger, chain = Ledger(on_free), [b"%d" % number for number in range(5000)]
    for holder, object in zip([MAKER, *chain], chain, strict=False):
        ledger.declare(object, holder)
        if holder != MAKER:
            ledger.entries[holder].pins.append(object)
    ledger.drop_holder(MAKER)
    assert (freed, ledger.entries) == (chain, {})
