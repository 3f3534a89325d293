"""Sets of ids against Python's own."""

import hmac
import random
from collections import Counter

import numpy as np

from lightning_unlearn.records.history import Facts, History, Scheme
from lightning_unlearn.records.idsets import contains, merge, tally, union, without

NAMES = [b"1", b"10", b"100", b"11", b"2", b"b", b"zz", b"zzzz"]


def ids(*names):
    return np.array(names, "S")


def counted(pair):
    return list(zip(*(part.tolist() for part in pair), strict=True))


def test_sets_of_any_widths_and_sizes():
    draw = random.Random(0)
    for _ in range(100):
        first, second = (draw.choices(NAMES, k=draw.randrange(6)) for _ in range(2))
        members, tallies = union([ids(*second)]), [tally(ids(*first)), tally(ids(*second))]
        assert counted(tallies[0]) == sorted(Counter(first).items())
        assert counted(merge(tallies)) == sorted((Counter(first) | Counter(second)).items())
        assert union([ids(*first), members]).tolist() == sorted({*first, *second})
        assert contains(members, ids(*first)).tolist() == [name in second for name in first]
        assert without(ids(*first), members).tolist() == [name for name in first if name not in second]
        assert not len(without(members, members))
        assert History(Facts("Ridge", {}), *tallies[0]).count_rows(members) == sum(name in second for name in first)


def test_a_requests_digest_is_keyed_by_a_secret_of_its_lineage():
    history, other = History(Facts("Ridge", {})), History(Facts("Ridge", {}))
    secret = bytes.fromhex(history.facts.secret)
    assert history.digest_request(ids(b"1", b"23")) == hmac.digest(secret, b"1\x0023", "sha256").hex()
    assert len(secret) == 32 and other.facts.secret != history.facts.secret


def test_a_scheme_keeps_the_classes_of_earlier_fits():
    scheme = Scheme(False, 5, {"cat": 0})
    assert scheme.after(Scheme(False, 9, {"dog": 1})) == Scheme(False, 5, {"cat": 0, "dog": 1})
    assert scheme.after(None) == scheme
