"""The relations that `process/timing.py` states between its timings."""

from ratelimit_app.models.database import IDLE_TRANSACTION_SECONDS, LOCK_WAIT_SECONDS
from ratelimit_app.models.own_connection import CONNECT_SECONDS
from ratelimit_app.process import timing as t


def test_an_edit_reaches_every_process_within_a_second():
    assert t.KEEPER_PAUSE_SECONDS + t.CHECK_IN_SECONDS < 1


def test_an_edit_by_raw_sql_arrives_within_a_minute():
    assert t.REREAD_SECONDS + t.KEEPER_PAUSE_SECONDS + t.CHECK_IN_SECONDS < 60


def test_figures_arrive_within_two_seconds():
    assert t.EVENTS_SECONDS + t.BATCH_SECONDS + t.CHECK_IN_SECONDS + t.KEEPER_PAUSE_SECONDS < 2


def test_requests_of_a_busy_process_do_not_wait_for_check_ins():
    assert 2 * t.CHECK_IN_SECONDS < t.NEWS_FRESH_SECONDS


def test_a_wait_outlasts_the_keepers_pause():
    assert t.KEEPER_PAUSE_SECONDS + t.LATE_REPLY_SECONDS < t.PATIENCE_SECONDS


def test_after_a_wait_in_vain_most_requests_do_not_wait():
    assert min(t.SLOW_KEEPER_SECONDS, t.SLOW_TRIP_SECONDS) > 2 * t.PATIENCE_SECONDS


def test_a_keeper_keeps_its_lease_and_a_paused_one_learns_that_it_has_lost_it():
    assert t.CHECK_IN_SECONDS < t.NEWS_FRESH_SECONDS < t.LEASE_SECONDS


def test_a_frozen_keepers_locks_do_not_stall_its_successor():
    assert IDLE_TRANSACTION_SECONDS < t.LEASE_SECONDS + t.STALLED_SECONDS


def test_a_stalled_keeper_stays_behind_while_another_is_tried():
    assert t.STALLED_SECONDS < t.FAILING_SECONDS


def test_a_silent_connection_is_replaced_neither_too_soon_nor_too_late():
    assert max(CONNECT_SECONDS, LOCK_WAIT_SECONDS) < t.SILENT_SECONDS < t.STALLED_SECONDS


def test_one_pause_of_the_process_does_not_look_like_an_outage():
    assert t.LONGEST_TICK_SECONDS < t.DATABASE_DOWN_SECONDS


def test_one_wait_confirms_the_keepers_doubt():
    assert min(t.PATIENCE_SECONDS, t.LONGEST_TICK_SECONDS) > t.DOUBTED_SECONDS


def test_a_keeper_that_reads_at_each_turn_can_say_that_the_database_is_up():
    assert t.KEEPER_PAUSE_SECONDS + t.CHECK_IN_SECONDS < t.DATABASE_FRESH_SECONDS


def test_the_doubt_lasts_until_the_next_keeper_can_judge():
    assert t.LEASE_SECONDS + t.DATABASE_DOWN_SECONDS < t.DOUBT_KEPT_SECONDS


def test_one_failed_check_in_causes_no_trip_afterwards():
    assert 2 * t.CHECK_IN_SECONDS < t.BRIEF_CUT_SECONDS


def test_an_ending_process_gives_up_on_a_frozen_database_early():
    assert t.STUCK_AT_EXIT_SECONDS < t.SILENT_AT_EXIT_SECONDS < t.LAST_SAVE_SECONDS


def test_a_site_that_is_only_idle_wakes_in_time():
    assert t.LISTEN_SECONDS + 2 * t.CHECK_IN_SECONDS < t.ABANDONED_SECONDS
    assert t.ANNOUNCE_SECONDS + t.LISTEN_SECONDS + t.CHECK_IN_SECONDS < t.GONE_SECONDS


def test_a_batch_that_comes_again_is_recognised():
    assert max(t.SAVED_KEPT_SECONDS, t.SAVED_ELSEWHERE_SECONDS) < t.SENDER_KEPT_SECONDS


def test_an_answer_outlasts_its_wait():
    assert t.PATIENCE_SECONDS < t.MESSAGE_KEPT_SECONDS


def test_an_edge_report_outlasts_a_missed_one():
    assert 2 * t.EDGE_REPORT_SECONDS < t.EDGE_KEPT_SECONDS
