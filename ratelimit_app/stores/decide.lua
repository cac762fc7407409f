-- Tests every meter of a request, then spends from all or none.
-- memory.py and algorithms.py do the same in Python; the tests hold the two to one model.
--
-- KEYS[i]  meter i's counter
-- ARGV[1]  the call and then each meter, packed as in redis.py
-- ARGV[2]  the request's name in concurrency slots, if it has one
-- Reply    now, delay, then for each meter: short (0, 1, or 2 for a new lock), remaining, wait
--
-- Each algorithm reads its counter and tells `decide` how many units are free. That runs all the
-- later meters before it returns, so by then every meter has been tested and none has been
-- written. It returns the units to add (0 for none, negative to give back) and, if there is a
-- wait to report, the number of free units to wait for. The algorithm writes, and sets the wait.
--
-- Times are whole microseconds. Numbers travel packed because Lua's own text keeps 14 digits.
-- A write that takes memory comes before any that frees it: a full Redis checks only the first.
-- Each run allocates every function anew, with every outer local that it uses. That is why the
-- algorithms are branches of one function, and why constants are declared where they are used.

local op, ask_time, now, spent_at, _, position = struct.unpack('<BBddd', ARGV[1])
if ask_time == 1 then
  -- Where TIME is refused, the caller's clock serves. No algorithm lets it run backwards.
  local time = redis.pcall('TIME')
  now = time[1] and time[1] * 1000000 + time[2] or math.floor(now)
end

local reply = { now, 0, 0, 0, 0, nil, nil, nil, nil, nil, nil } -- With room for three meters.
local run_out -- Once any meter is short: by rule, its longest wait; and whether to refuse.
local count

local function decide(index, phase, rule, capacity, cost, free)
  local SPEND, GIVE_BACK, BOTH, SPEND_ONLY = 0, 2, 0, 2
  local at, short = 3 * index, free < cost and phase ~= SPEND_ONLY
  if short then
    run_out = run_out or {}
    run_out[rule], run_out.refuses = run_out[rule] or 0, run_out.refuses or rule >= 0
  end
  reply[at], reply[at + 1], reply[at + 2] = short and 1 or 0, 0, 0
  if KEYS[index + 1] then count(index + 1) end
  local units, pays = 0, op == SPEND and (phase == BOTH or phase == SPEND_ONLY)
  if pays and not (run_out and (run_out.refuses or run_out[rule])) then
    units, free = cost, free - cost
  end
  if free < 0 then free = 0 end
  reply[at + 1] = free
  if op == GIVE_BACK then return -cost end
  if short then return 0, cost <= capacity and cost end
  return units, free < capacity and free + 1
end

-- With no `lasts`, the key exists and its expiry stands. That takes Redis half the time.
local function save(key, a, b, c, lasts)
  local state = struct.pack('<ddd', a > 0 and a or 0, b, c)
  if not lasts then return redis.call('SETRANGE', key, '0', state) end
  redis.call('SET', key, state, 'PX', math.floor(lasts / 1000) + 1)
end

function count(index)
  local SPEND, GIVE_BACK, BOTH, TEST_ONLY, SPEND_ONLY = 0, 2, 0, 1, 2
  local TOKEN_BUCKET, FIXED_WINDOW, SLIDING_WINDOW, SLIDING_LOG = 1, 2, 3, 4
  local LEAKY_BUCKET, SLOTS, LOCK = 5, 6, 7
  -- A shadow rule's number is negative. `times` more follow: a calendar's edges, or a lock's steps.
  local kind, phase, hopeless, times, rule, capacity, cost, amount, burst, period, times_at =
    struct.unpack('<BBBHdddddd', ARGV[1], position)
  position = times_at + 8 * times
  -- Most counters are three numbers, of which the first is a count.
  local key, at, wait, a, b, c = KEYS[index], 3 * index
  local state = kind ~= SLIDING_LOG and kind ~= SLOTS and kind > 0 and redis.call('GET', key)
  if state then a, b, c = struct.unpack('<ddd', state) end

  if kind == TOKEN_BUCKET then
    -- The level is units used times the period, so that it drains by a whole `amount` each
    -- microsecond. `opened` is when it was last empty: older spends have nothing to give back.
    local level, saved, opened = a or 0, b, c
    local full, as_of = burst * period, saved or now
    if level > full then level = full end
    if now > as_of then level, as_of = level - (now - as_of) * amount, now end
    if level <= 0 then level, opened = 0, now end
    local free = math.floor((full - level) / period)
    local units, wanted = decide(index, phase, rule, capacity, cost, free)
    if units > 0 or (units < 0 and spent_at >= opened) then
      level = level + units * period
      -- Kept for a period at least, in case an edit slows the refill. That is counted from the
      -- end of this quarter of a period, so that the next writes can leave the expiry alone.
      local quarter = as_of - as_of % (period / 4)
      local stands = saved and saved >= quarter and level <= amount * period
      local lasts = not stands and math.max(quarter + 1.25 * period, as_of + level / amount) - now
      save(key, level, as_of, opened, lasts)
    end
    wait = wanted and as_of - now + math.ceil((level - full + wanted * period) / amount)

  elseif kind == FIXED_WINDOW then
    local used, ends, opened = a, b, c
    local is_new = not used or ends <= now
    if is_new then
      used, ends, opened = 0, now - now % period + period, now
      for place = 0, times - 1 do
        local edge = struct.unpack('<d', ARGV[1], times_at + 8 * place)
        if edge > now then ends = edge break end
      end
    end
    local units, wanted = decide(index, phase, rule, capacity, cost, amount - used)
    if units > 0 or (units < 0 and spent_at >= opened) then
      save(key, used + units, ends, opened, is_new and ends - now)
    end
    wait = wanted and ends - now

  elseif kind == SLIDING_WINDOW then
    -- The last window's count weighs as much as that window still overlaps the period up to now.
    local current, previous, start = a, b, c
    local this_start = now - now % period
    local is_new = not current or start < this_start
    if is_new then
      previous = start == this_start - period and current or 0
      current, start = 0, this_start
    end
    local left = start + period - now
    local free = amount - current - math.ceil(previous * math.min(period, left) / period)
    local units, wanted = decide(index, phase, rule, capacity, cost, free)
    if units > 0 or spent_at >= start then
      current = current + units
    elseif spent_at >= start - period then
      previous = math.max(0, previous + units)
    end
    if units ~= 0 then save(key, current, previous, start, is_new and left + period) end
    local room = wanted and amount - wanted
    if room and current > room then
      wait = left + period - math.floor(room * period / current)
    elseif room then
      wait = left - math.floor((room - current) * period / previous)
    end

  elseif kind == SLIDING_LOG then
    -- A list with the time of each unit, newest first.
    local function time_of(place) return tonumber(redis.call('LINDEX', key, place)) end
    local live, lapsed = 0, redis.call('LLEN', key)
    if lapsed > 0 and time_of(-1) > now - period then live = lapsed end
    while live < lapsed do
      local middle = math.floor((live + lapsed) / 2)
      if time_of(middle) > now - period then live = middle + 1 else lapsed = middle end
    end
    local units, wanted = decide(index, phase, rule, capacity, cost, amount - live)
    if units > 0 then
      local newest = live > 0 and math.max(now, time_of(0)) or now
      for _ = 1, units do redis.call('LPUSH', key, newest) end
      redis.call('LTRIM', key, 0, live + units - 1)
      redis.call('PEXPIRE', key, math.ceil((newest + period - now) / 1000))
    elseif units < 0 then
      redis.call('LREM', key, -units, spent_at)
    end
    wait = wanted and time_of(amount - wanted) + period - now

  elseif kind == LEAKY_BUCKET then
    -- Remembers the last turn that it gave: its units, its start, and when it was booked.
    local last, start, booked = a, b, c
    local _, _, _, _, patience = struct.unpack('<BBddd', ARGV[1])
    local interval, delays_request = math.ceil(period / amount), rule >= 0 and phase == BOTH
    local delay = last and math.max(0, start + math.min(last, amount) * interval - now) or 0
    local longest = math.min(burst * interval, math.floor(patience))
    if delays_request then reply[2] = math.max(reply[2], delay) end
    local fits = delay <= longest and cost <= amount
    local free = fits and cost + math.floor((longest - delay) / interval) or 0
    local units, wanted = decide(index, phase, rule, capacity, cost, free)
    if units > 0 then
      start = now + (delays_request and reply[2] or delay) -- Another bucket may hold it longer.
      delay = start + units * interval - now
      save(key, units, start, now, start + period - now)
    elseif units < 0 and booked == spent_at then -- An earlier turn stays a gap: others wait behind.
      save(key, 0, start, 0, math.max(0, start + period - now))
    end
    wait = wanted and math.min(delay, delay - longest + math.max(0, wanted - cost) * interval)

  elseif kind == SLOTS then
    -- A sorted set of the requests in flight, by the end of their lease, which is the period.
    -- A renewal must not bring back a slot that was released meanwhile.
    local holder, mode = ARGV[2] or '', phase == SPEND_ONLY and 'XX' or 'CH'
    local free = amount - redis.call('ZCOUNT', key, now + 1, '+inf')
    local units, wanted = decide(index, phase, rule, capacity, cost, free)
    if units > 0 then
      redis.call('ZADD', key, mode, now + period, holder)
      redis.call('ZREMRANGEBYSCORE', key, '-inf', now)
      redis.call('PEXPIRE', key, period / 1000)
    elseif units < 0 then
      redis.call('ZREM', key, holder)
    end
    wait = wanted and 1000000 -- Nobody knows.

  elseif kind == LOCK then
    -- It comes before its rule's limits, so it learns how long they refuse. All that is one
    -- offence. The period is how long a step is remembered.
    local function length(step)
      return struct.unpack('<d', ARGV[1], times_at + 8 * (math.min(step, times) - 1))
    end
    local step, since, same_until = a, b, c
    local ends = step and since + length(step) or 0
    local _, wanted = decide(index, phase, rule, capacity, cost, now < ends and 0 or 1)
    local out_for = op == SPEND and phase == TEST_ONLY and run_out and run_out[rule]
    if out_for and now >= math.max(ends, same_until or 0) then
      step = (step or 0) + 1
      ends, wanted, reply[at], reply[at + 1] = now + length(step), 1, 2, 0
      save(key, step, now, now + out_for, math.max(ends - now, out_for) + period)
    end
    wait = wanted and ends - now

  else -- An amount of zero.
    decide(index, phase, rule, capacity, cost, 0)
  end

  if reply[at] > 0 and op ~= GIVE_BACK then
    wait = hopeless == 1 and period or wait or 0
    run_out[rule] = math.max(wait, run_out[rule])
  end
  reply[at + 2] = wait or 0
end

local RESET = 3
if op == RESET then
  for _, key in ipairs(KEYS) do redis.call('DEL', key) end
end
count(1)
return reply
