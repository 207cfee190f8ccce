"""Which labels look wrong, and in what order."""

import numpy as np

from towers.tasks.defect.guard.limits import CAUSE
from towers.tasks.defect.wrong_labels import doubtful_labels


def ranked(*parts, unusable=()):
    """A part is its labels, such as "001", and its scores. Returns (part, picture) pairs."""
    places = [(n, row) for n, (labels, _) in enumerate(parts) for row in range(len(labels))]
    records = {
        "label": np.array([int(label) for labels, _ in parts for label in labels]),
        "score": np.concatenate([scores for _, scores in parts]),
        CAUSE: np.array([int(place in unusable) for place in places]),
    }
    return [places[row] for row in doubtful_labels(records, 0.5, [str(n) for n, _ in places])]


SOUND = [("000", [0.1, 0.2, 0.3]), ("111", [0.7, 0.8, 0.9])] * 10


def test_wrong_verdicts_go_by_their_depth_in_the_other_class():
    parts = ("1", [0.25]), ("0", [0.95]), ("0", [0.6]), ("1", [0.9])
    assert ranked(*parts, *SOUND) == [(1, 0), (0, 0), (2, 0)]


def test_a_label_that_its_part_outvotes_comes_first_even_if_the_model_misses_the_defect():
    parts = ("1", [0.01]), ("101", [0.4, 0.45, 0.6]), ("001", [0.1, 0.1, 0.35])
    assert ranked(*parts, *SOUND) == [(1, 1), (2, 2), (0, 0), (1, 0)]


def test_a_lone_label_that_the_verdicts_bear_out_is_not_doubted():
    assert ranked(("001", [0.1, 0.1, 0.9]), ("110", [0.9, 0.9, 0.1]), *SOUND) == []


def test_parts_have_no_say_where_a_defect_mostly_shows_on_one_picture():
    sides = [("001", [0.1, 0.2, 0.9])] * 10
    assert ranked(("001", [0.1, 0.2, 0.4]), ("0", [0.95]), *sides) == [(1, 0), (0, 2)]


def test_one_other_picture_outvotes_nothing():
    assert ranked(("01", [0.1, 0.2]), *SOUND) == [(0, 1)]


def test_in_a_lot_a_right_lone_defect_does_not_precede_a_wrong_label():
    assert ranked(("0" * 19 + "1", [0.1] * 18 + [0.9, 0.9]), *SOUND) == [(0, 18)]


def test_a_frame_that_cannot_be_judged_is_no_witness():
    assert ranked(("0001", [0.1, 0.1, 0.1, 0.9]), *SOUND, unusable=[(0, 0)]) == []


def test_slips_do_not_switch_the_vote_off_where_defects_are_rare():
    slips = [("001", [0.1, 0.1, 0.2])] * 3
    found = ranked(*slips, ("111", [0.01, 0.9, 0.9]), *SOUND[::2])
    assert found == [(0, 2), (1, 2), (2, 2), (3, 0)]


def test_a_lone_verdict_against_a_lone_label_bears_nothing_out():
    assert ranked(("001", [0.9, 0.9, 0.1]), *SOUND)[0] == (0, 2)
