"""Every timing of check-ins, the lease and the keeper, and the relations that must hold.

`tests/process/test_timing.py` holds the relations. The database's own time limits are set in
`models/database.py` and `models/own_connection.py`.
"""

from ratelimit_app.rules.rates import DAY

# Check-ins and batches.
# - An edit reaches every process within a second: KEEPER_PAUSE + CHECK_IN < 1.
# - Figures arrive within two seconds: EVENTS + BATCH + CHECK_IN + KEEPER_PAUSE < 2.
# - A busy process's requests do not wait for check-ins: 2 * CHECK_IN < NEWS_FRESH.
IDLE_SECONDS = 25  # A process with no request for this long stops checking in.
CHECK_IN_SECONDS = 0.3  # The pause between check-ins.
EVENTS_SECONDS = 0.3  # The pause between readings of the requests' events.
BATCH_SECONDS = 0.5  # The shortest time between regular batches.
NEWS_FRESH_SECONDS = 2  # If the last check-in is older, a request has one made first.
NEWS_FRESH_WITHOUT_THREADS_SECONDS = 1  # The same, where requests make all the check-ins.
OWN_READING_SECONDS = 2  # Rules from the database may be ahead of those in Redis for this long.

# Waiting for a job, or for the keeper.
# - A wait outlasts the keeper's pause: KEEPER_PAUSE + LATE_REPLY < PATIENCE.
# - After a wait in vain, most requests do not wait: 2 * PATIENCE < SLOW_KEEPER and SLOW_TRIP.
PATIENCE_SECONDS = 1  # The longest that a request waits.
SLOW_KEEPER_SECONDS = 10  # After the keeper has failed to answer, it is not asked for this long.
SLOW_TRIP_SECONDS = 5  # The same, after this process's own trip to the database has failed.
FIRST_LOAD_SECONDS = 15  # The wait for the first rules. Many workers may start on few cores.
COMMAND_SECONDS = 120  # A command's wait for the saving of a backlog.
FORK_SECONDS = 2  # A fork's wait for an edit to be published.
LATE_REPLY_SECONDS = 0.2  # How late Redis may end a blocking read.
ANSWER_POLL_SECONDS = 0.02  # Without threads: the wait for an answer between tries for the lease.

# The lease.
# - A keeper that checks in keeps it, and a paused one learns that it has lost it:
#   CHECK_IN < NEWS_FRESH < LEASE.
# - A frozen keeper's locks do not stall its successor: IDLE_TRANSACTION < LEASE + STALLED.
# - A stalled keeper stays behind while another one is tried: STALLED < FAILING.
LEASE_SECONDS = 5  # How long it lasts. Each check-in renews it.
STALLED_SECONDS = 10  # A keeper that has not saved for this long is failing.
FAILING_SECONDS = 30  # It then has the lowest rank for this long, unless it saves.
LONGEST_TICK_SECONDS = 1  # One check-in advances the lease's clock by this much at most.
LISTEN_SECONDS = 0.5  # The pause between a listener's tries while Redis is down.
CALLED_SHARE = 0.4  # A listener that a service calls stays awake for this share of IDLE.

# The keeper's jobs.
# - A silent connection is replaced before its keeper has stalled, but not while it may only be
#   connecting or waiting for a lock: CONNECT and LOCK_WAIT < SILENT < STALLED.
# - An edit by raw SQL arrives within a minute: REREAD + KEEPER_PAUSE + CHECK_IN < 60.
KEEPER_PAUSE_SECONDS = 0.4  # The pause between turns of each job. A question ends it.
SILENT_SECONDS = 7  # A connection whose query has had no answer for this long is cut.
SILENT_CHORE_SECONDS = 60  # The same for a chore, whose query may be slow.
REREAD_SECONDS = 55  # All rules are read this often, because raw SQL changes no marker.
ALERTS_SECONDS = 5  # How often the features' `check` runs.
TIDY_SECONDS = 60  # How often their `tidy` runs.
FAST_CLOCK_SECONDS = 600  # A chore that is marked up to this far ahead is left to that host.

# Watching the database. DATABASE_* and DOUBTED are measured by the lease's clock.
# - One pause of the process does not look like an outage: LONGEST_TICK < DATABASE_DOWN.
# - A request's one wait confirms the keeper's doubt: DOUBTED < PATIENCE and LONGEST_TICK.
# - A keeper that reads at each turn can say "up": KEEPER_PAUSE + CHECK_IN < DATABASE_FRESH.
# - The doubt lasts until the next keeper can judge: LEASE + DATABASE_DOWN < DOUBT_KEPT.
DATABASE_DOWN_SECONDS = 3  # A database that has not answered for this long is down.
DOUBTED_SECONDS = 0.9  # The same, if the keeper says that it has no answer either.
DATABASE_RETRY_SECONDS = 2  # The pause between tries while there is no answer.
DATABASE_FRESH_SECONDS = 1  # An answer shows for this long that the database is up.
DOUBT_KEPT_SECONDS = 3 * LEASE_SECONDS  # How long Redis keeps the keeper's doubt.

# Trips to the database by a process that is cut off from the keeper.
# - One failed check-in causes no trip afterwards: 2 * CHECK_IN < BRIEF_CUT.
TRIP_PAUSE_SECONDS = (3, 5)  # At random in this range, so that processes do not come together.
BRIEF_CUT_SECONDS = 1  # After a longer cut, there is one last trip within this time.

# The end of a process.
# - It gives up on a frozen database early: STUCK_AT_EXIT < SILENT_AT_EXIT < LAST_SAVE.
LAST_SAVE_SECONDS = 5  # The wait for the last batches to be saved.
LAST_PUBLISH_SECONDS = 10  # The wait for the process's own edit to be published.
SILENT_AT_EXIT_SECONDS = 1  # The wait for a save ends if the connection is silent for this long.
STUCK_AT_EXIT_SECONDS = 0.5  # A job whose connection is silent for this long is not waited for.
EXIT_POLL_SECONDS = 0.05  # How often the wait for a save looks at the connection.

# Site ids.
# - A site that is only idle wakes in time: LISTEN + 2 * CHECK_IN < ABANDONED, and
#   ANNOUNCE + LISTEN + CHECK_IN < GONE.
ABANDONED_SECONDS = 2  # Another id's batch that is this old, and has no keeper, is saved here.
GONE_SECONDS = 5  # A site that is called for this long, and gets no keeper, has stopped.
ANNOUNCE_SECONDS = 1  # How often the keeper checks that others can find its id.

# How long things are kept.
# - A batch that comes again is recognised: SAVED_KEPT and SAVED_ELSEWHERE < SENDER_KEPT.
# - An answer outlasts its wait, and an edge report a missed one: PATIENCE < MESSAGE_KEPT, and
#   2 * EDGE_REPORT < EDGE_KEPT.
KEYS_KEPT_SECONDS = 90 * DAY  # In Redis: the rules, and batches that wait.
SAVED_KEPT_SECONDS = 3600  # In Redis: the number of a sender's last saved batch.
SENDER_KEPT_SECONDS = 7 * DAY  # The same number in the database.
SAVED_ELSEWHERE_SECONDS = DAY  # An older batch that was saved as abandoned is not saved again.
MESSAGE_KEPT_SECONDS = 60  # Questions, answers and calls.
EDGE_KEPT_SECONDS = 60  # An Envoy service's report that it is running.
EDGE_REPORT_SECONDS = 20  # The pause between those reports.
