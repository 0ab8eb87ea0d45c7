import pytest
from hypothesis import given
from hypothesis import strategies as st

from pinfold.spec.errors import InvalidError
from pinfold.spec.limits import DEFAULT_PIDS, Limits, parse_gpus, parse_limits
from tests.sandbox.rig import refused

MIB, GIB = 2**20, 2**30


def test_nothing_is_limited_unless_asked():
    assert parse_limits() == Limits(None, None, None, None)


@pytest.mark.parametrize("field", ["memory", "disk"])
@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("512Mi", 512 * MIB),
        ("1.5Gi", 3 * GIB // 2),
        ("65536Ki", 64 * MIB),
        ("1G", 10**9),
        ("1.1G", 1_100_000_000),
        ("512M", 512_000_000),
        ("512m", 512 * MIB),
        ("65536k", 64 * MIB),
        ("2g", 2 * GIB),
        (".5g", GIB // 2),
        ("1gb", GIB),
        ("1GB", GIB),
        (" 1 GiB ", GIB),
        ("100000000b", 10**8),
        ("1e9", 10**9),
        ("129E6", 129_000_000),
        ("100000000.5", 100_000_001),
        (1e9, 10**9),
        (GIB, GIB),
    ],
)
def test_sizes_are_read_as_kubernetes_and_docker_write_them(field, given, size):
    parsed = getattr(parse_limits(**{field: given}), field)
    assert (parsed, type(parsed)) == (size, int)


@pytest.mark.parametrize(
    ("given", "cpus"),
    [
        ("500m", 0.5),
        (0.5, 0.5),
        ("2", 2),
        (2, 2),
        ("10m", 0.01),
        (0.1 + 0.2, 0.3),
        ("1.0001", 1.001),
    ],
)
def test_cpus_are_a_number_or_thousandths(given, cpus):
    assert parse_limits(cpus=given).cpus == cpus


@pytest.mark.parametrize("given", [DEFAULT_PIDS, str(DEFAULT_PIDS), float(DEFAULT_PIDS)])
def test_pids_are_a_whole_number(given):
    assert parse_limits(pids=given).pids == DEFAULT_PIDS


@pytest.mark.parametrize("field", Limits._fields)
@pytest.mark.parametrize(
    "given",
    [
        *(True, False, 0, "0", -1, "-1g", float("nan"), float("inf"), "nan", "", ".", "g", "1x"),
        *(b"64", [64], "1e99", 1e300, "9" * 5000, "\u0666\u0664", "1_000", "64\n64"),
        pytest.param(10**5000, id="enormous"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_nonsense_is_refused_with_the_field_and_the_accepted_forms(field, given):
    with refused("invalid_argument", InvalidError, match=rf"^{field}=.*Give .*such as"):
        parse_limits(**{field: given})


@pytest.mark.parametrize(
    ("field", "allowed", "beyond"),
    [
        ("memory", "16Mi", 16 * MIB - 1),
        ("memory", "1Pi", 2**50 + 1),
        ("disk", "1Mi", MIB - 1),
        ("cpus", "10m", "9m"),
        ("cpus", 8192, 8193),
        ("cpus", "500m", "500M"),
        ("pids", 8, 7),
        ("pids", 4194304, 4194305),
        ("pids", 64, 64.5),
    ],
)
def test_each_limit_has_a_range(field, allowed, beyond):
    assert getattr(parse_limits(**{field: allowed}), field)
    with refused("invalid_argument", InvalidError, match=field):
        parse_limits(**{field: beyond})


@given(st.sampled_from(Limits._fields), st.text("0123456789.eE+-mMGgib ") | st.floats())
def test_any_value_is_refused_or_parses_to_one_that_parses_to_itself(field, value):
    try:
        limits = parse_limits(**{field: value})
    except InvalidError:
        return
    assert parse_limits(*limits) == limits


@pytest.mark.parametrize(
    ("given", "gpus"),
    [
        *[(none, None) for none in (None, 0, "0", [])],
        ("all", "all"),
        *[(count, 2) for count in (2, "2", "count=2")],
        *[(one, (1,)) for one in ([1], "device=1", "1,")],
        *[(two, (0, 2)) for two in ([2, 0, 2], (0, 2), "0, 2", '"device=0,2"')],
    ],
)
def test_gpus_are_all_a_count_or_indices(given, gpus):
    assert parse_gpus(given) == gpus


@pytest.mark.parametrize("given", [True, -1, 1.0, "", "some", "device=", [-1], [True], ["0"], 9999])
def test_other_gpus_are_refused(given):
    with refused("invalid_argument", InvalidError, match=r"^gpus=.*a count"):
        parse_gpus(given)
