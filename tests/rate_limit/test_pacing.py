"""The limiter against models of providers, in simulated time."""

import pytest

from tests.support.rate_simulation import Bucket, FixedWindow, Provider, Simulation, SlidingWindow

windows = pytest.mark.parametrize("window", [Bucket, FixedWindow, SlidingWindow])
clusters = pytest.mark.parametrize("size", [{"workers": 1, "slots": 64}, {"workers": 3}], ids=str)
units = pytest.mark.parametrize(("unit", "limit"), [("requests", 40), ("tokens", 4000)])


@windows
@clusters
@units
@pytest.mark.parametrize("told", ["configured", "true", "minute", "minute, remaining a second"])
def test_a_stated_limit_is_used_and_not_passed(window, size, unit, limit, told):
    configured = {f"{unit}_per_minute": 60 * limit} if told == "configured" else None
    provider = Provider(window(limit), unit, headers=None if configured else told)
    run = Simulation(provider, configured=configured, token_range=(50, 150), **size).run(400)
    assert run.refused_share <= 0.01
    assert run.share_used >= 0.9


@windows
@clusters
@pytest.mark.parametrize("retry_after", [None, "exact", "seconds"])
def test_a_limit_is_found_from_refusals_alone(window, size, retry_after):
    run = Simulation(Provider(window(40), retry_after=retry_after), **size).run(600)
    assert run.refused_share <= 0.02
    assert run.share_used >= 0.88


@windows
def test_a_token_limit_is_found_from_refusals_alone(window):
    run = Simulation(Provider(window(4000), "tokens"), token_range=(50, 150)).run(600)
    assert run.refused_share <= 0.025
    assert run.share_used >= 0.8


@windows
@pytest.mark.parametrize("limit", [40, 300])
def test_a_limit_that_is_truly_for_a_minute(window, limit):
    provider = Provider(window(limit, period=60), headers="true", retry_after="seconds")
    run = Simulation(provider, workers=1, slots=64).run(400)
    assert run.refused_share <= 0.02
    assert run.share_used >= 0.9


@pytest.mark.parametrize("headers", [None, "minute"])
@pytest.mark.parametrize("new_limit", [15, 80])
def test_the_pace_follows_a_limit_that_changes(headers, new_limit):
    window = Bucket(40)
    run = Simulation(Provider(window, headers=headers))
    run.at(6, lambda: setattr(window, "limit", new_limit))
    run.run(240 + 26 * new_limit)
    assert run.rate(22, 27) >= 0.9 * new_limit
    assert len(run.refused) <= (5 if headers else 40)


def test_a_configured_limit_that_is_too_high_is_corrected():
    run = Simulation(Provider(Bucket(40)), configured={"requests_per_minute": 6000}).run(600)
    assert run.refused_share <= 0.02
    assert run.share_used >= 0.9


def test_a_configured_limit_holds_though_the_provider_allows_more():
    provider = Provider(Bucket(100), headers="minute")
    run = Simulation(provider, configured={"requests_per_minute": 1200}).run(200)
    assert 18 <= run.rate(0, 9) <= 20


@clusters
@pytest.mark.parametrize("share", [0.002, 0.02, 0.1])
def test_stray_refusals_cost_little(size, share):
    calm = Simulation(Provider(), **size).run(1500)
    run = Simulation(Provider(stray_share=share), **size).run(1500)
    assert run.refused
    assert calm.seconds / run.seconds >= 0.75


def test_without_a_limit_every_slot_is_soon_busy():
    run = Simulation(Provider(), workers=1, slots=64).run(640)
    assert run.accepted[63][0] < 0.4
    assert run.rate(0.5, 2) > 300


def test_without_a_limit_redis_is_seldom_asked():
    assert Simulation(Provider()).run(2000).round_trips < 0.3 * 2000


def test_an_instant_provider_is_not_held_back_for_long():
    assert Simulation(Provider(latency=0), workers=1, slots=64).run(2000).seconds < 1.2


def test_workers_get_like_parts_of_the_limit():
    run = Simulation(Provider(Bucket(40), headers="minute")).run(900)
    assert min(run.calls_by_worker) > 240


@pytest.mark.parametrize(
    "fault", [("stored", b""), ("stored", b"not JSON"), ("store_is_down", True)], ids=str
)
def test_losing_redis_neither_floods_nor_stalls(fault):
    run = Simulation(Provider(Bucket(40), headers="minute"))
    run.at(3, lambda: setattr(run, *fault))
    run.at(9, lambda: setattr(run, "store_is_down", False))
    run.run(600)
    assert not run.refused
    assert run.share_used >= 0.9


def test_an_outage_is_asked_about_seldom_and_outlived():
    provider = Provider(Bucket(40), headers="minute")
    run = Simulation(provider)
    run.at(3, lambda: setattr(provider, "stray_share", 1))
    run.at(63, lambda: setattr(provider, "stray_share", 0))
    run.run(800)
    assert len(run.refused) < 60  # Less than one a second.
    assert run.rate(75, 80) >= 36


def test_a_provider_that_refuses_half_of_all_calls_is_not_given_up_on():
    assert Simulation(Provider(stray_share=0.5), workers=1, slots=64).run(1000).seconds < 40


@clusters
@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("retry_after", [None, "seconds"])
def test_a_provider_that_first_turns_every_call_away_is_not_crawled_at(size, times, retry_after):
    run = Simulation(Provider(refuses_each=times, retry_after=retry_after), **size).run(500)
    assert run.seconds < 60


@windows
def test_a_very_low_limit_is_not_mistaken_for_that(window):
    run = Simulation(Provider(window(1, period=5), retry_after="seconds"), workers=1).run(100)
    assert len(run.refused) < 2 * run.seconds
    assert run.share_used >= 0.85
