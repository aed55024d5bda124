import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kerneljudge.common import units
from kerneljudge.judge.verdict import Trace
from kerneljudge.report import charts
from kerneljudge.report.axes import Axis

seeded = settings(derandomize=True, deadline=None)
times_us = st.floats(0.001, 1e9)


@pytest.mark.parametrize(
    ("function", "value", "text"),
    [
        (units.microseconds, 630.4, "630 µs"),
        (units.microseconds, 999.7, "1.00 ms"),
        (units.microseconds, 0.484, "0.484 µs"),
        (units.microseconds, 84e6, "84.0 s"),
        (units.size, 512, "512 B"),
        (units.size, 33_660_000, "33.7 MB"),
        (units.compact, 33_660_000, "33.7M"),
        (units.seconds, 59.99, "1 min 0 s"),
        (units.seconds, 7300, "2 h 1 min"),
        (units.figure, 7.82e-5, "7.8e-5"),
        (units.figure, 9.996, "10.0"),
        (units.figure, float("nan"), "nan"),
        (units.percent, 99.97, "99.9%"),
        (units.percent, 0.001, "<0.01%"),
        (units.percent, 100, "100%"),
        (units.ratio, 0.5114, "0.51\u00d7"),
    ],
)
def test_figures_have_true_units(function, value, text):
    assert function(value) == text


@seeded
@given(times_us, times_us, st.sampled_from([Axis.linear, Axis.logarithmic]))
def test_an_axis_spans_its_values_with_labels_that_differ(one, other, make_axis):
    low, high = sorted([one, other])
    axis = make_axis(low, high)
    assert axis.low <= low * (1 + 1e-9) and high <= axis.high * (1 + 1e-9)
    assert 2 <= len({axis.label(tick) for tick in axis.ticks}) == len(axis.ticks) <= 8


@seeded
@given(st.lists(times_us, min_size=1, max_size=60))
def test_a_histogram_counts_every_sample(samples):
    picture = charts.histogram(samples)
    assert picture.bins.total() + picture.beyond == len(samples)
    assert picture.bins and all(0 <= index < charts.BINS for index in picture.bins)


def test_a_stray_sample_does_not_set_the_scale():
    picture = charts.histogram([630 + index / 100 for index in range(99)] + [5000])
    assert (picture.beyond, picture.axis.high < 640) == (1, True)


def test_a_long_timeline_keeps_its_span_in_few_marks(make):
    marks = charts.timeline(Trace.model_validate(make.trace(False, None, *["step"] * 5000)))
    assert len(marks) <= charts.TIMELINE_MARKS
    assert (sum(mark.launches for mark in marks), marks[0].start_us, marks[-1].end_us) == (5000, 0, 4999 * 12 + 8)


def test_distributions_share_an_axis_only_where_they_overlap():
    assert charts.histogram([40, 50], [45, 90]).axis == charts.histogram([45, 90], [40, 50]).axis
    assert charts.histogram([40, 50], [800, 900]).axis.high == 50
