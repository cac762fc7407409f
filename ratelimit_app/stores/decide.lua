-- Tests every meter of a request, then spends from all or none.
-- memory.py and algorithms.py do the same in Python; the tests hold the two to one model.
--
-- KEYS[i]      meter i's counter
-- ARGV[1]      the call, packed as in redis.py
-- ARGV[i + 1]  meter i, packed likewise
-- Reply        now, delay, then for each meter: short (0, 1, or 2 for a new lock), remaining, wait
--
-- Each algorithm reads its counter and tells `decide` how many units are free. That runs all the
-- later meters before it returns, so by then every meter has been tested and none has been
-- written. It returns the units to add (0 for none, negative to give back) and, if there is a
-- wait to report, the number of free units to wait for. The algorithm writes, and returns the wait.
--
-- Times are whole microseconds. Numbers travel packed because Lua's own text keeps 14 digits.
-- A write that takes memory comes before any that frees it: a full Redis checks only the first.

local call, pack, unpack = redis.call, struct.pack, struct.unpack
local min, max, floor, ceil = math.min, math.max, math.floor, math.ceil
local SPEND, GIVE_BACK, RESET = 0, 2, 3
local BOTH, TEST_ONLY, SPEND_ONLY = 0, 1, 2

local op, ask_time, now, spent_at, patience, holder_at = unpack('<BBddd', ARGV[1])
if ask_time == 1 then
  -- Where TIME is refused, the caller's clock serves. No algorithm lets it run backwards.
  local time = redis.pcall('TIME')
  if time[1] then now = time[1] * 1000000 + time[2] end
end

local reply = { now, 0, 0, 0, 0 }
local refused = false
local run_out = {} -- By rule: its longest wait.
local index, phase, shadow, hopeless, rule, capacity, cost, rest_at = 0 -- The meter being read.
local next_meter

local function decide(free)
  local at, phase, rule, capacity, cost = 3 * index, phase, rule, capacity, cost
  local short = phase ~= SPEND_ONLY and (free < cost or hopeless == 1)
  if short then
    run_out[rule] = run_out[rule] or 0
    refused = refused or shadow == 0
  end
  reply[at], reply[at + 1], reply[at + 2] = short and 1 or 0, 0, 0
  if KEYS[index + 1] then next_meter() end
  local units = 0
  if op == SPEND and not refused and not run_out[rule] and (phase == BOTH or phase == SPEND_ONLY) then
    units, free = cost, free - cost
  end
  if free < 0 then free = 0 end
  reply[at + 1] = free
  if op == GIVE_BACK then return -cost end
  if short then return 0, cost <= capacity and cost end
  return units, free < capacity and free + 1
end

local function load(key)
  local state = call('GET', key)
  if state then return unpack('<ddd', state) end
end

local function save(key, a, b, c, expires)
  call('SET', key, pack('<ddd', a, b, c), 'PX', floor((expires - now) / 1000) + 1)
end

local function closed()
  decide(0)
end

-- The level is units used times the period, so that it drains by a whole `amount` each
-- microsecond. `opened` is when it was last empty: older spends have nothing to give back.
local function token_bucket(key, amount, burst, period)
  local full = burst * period
  local level, at, opened = load(key)
  if not level then level, at = 0, now elseif level > full then level = full end
  if now > at then level, at = level - (now - at) * amount, now end
  if level <= 0 then level, opened = 0, now end
  local units, wanted = decide(floor((full - level) / period))
  if units > 0 or (units < 0 and spent_at >= opened) then
    level = max(0, level + units * period)
    -- Kept for a period at least, in case an edit slows the refill.
    save(key, level, at, opened, at + max(period, level / amount))
  end
  return wanted and at - now + ceil((level - full + wanted * period) / amount)
end

local function fixed_window(key, amount, _, period, spec)
  local used, ends, opened = load(key)
  if not used or ends <= now then
    used, ends, opened = 0, now - now % period + period, now
    for position = rest_at, #spec, 8 do -- The calendar's edges, if it has any.
      local edge = unpack('<d', spec, position)
      if edge > now then ends = edge break end
    end
  end
  local units, wanted = decide(amount - used)
  if units > 0 or (units < 0 and spent_at >= opened) then
    save(key, max(0, used + units), ends, opened, ends)
  end
  return wanted and ends - now
end

-- The last window's count weighs as much as that window still overlaps the period up to now.
local function sliding_window(key, amount, _, period)
  local current, previous, start = load(key)
  local this_start = now - now % period
  if not current or start < this_start then
    previous = start == this_start - period and current or 0
    current, start = 0, this_start
  end
  local left = start + period - now
  local units, wanted = decide(amount - current - ceil(previous * min(period, left) / period))
  if units > 0 or spent_at >= start then
    current = max(0, current + units)
  elseif spent_at >= start - period then
    previous = max(0, previous + units)
  end
  if units ~= 0 then save(key, current, previous, start, start + 2 * period) end
  if not wanted then return end
  local room = amount - wanted
  if current > room then return left + period - floor(room * period / current) end
  return left - floor((room - current) * period / previous)
end

-- A list with the time of each unit, newest first.
local function sliding_log(key, amount, _, period)
  local function time_of(place) return tonumber(call('LINDEX', key, place)) end
  local live, lapsed = 0, call('LLEN', key)
  if lapsed > 0 and time_of(-1) > now - period then live = lapsed end
  while live < lapsed do
    local middle = floor((live + lapsed) / 2)
    if time_of(middle) > now - period then live = middle + 1 else lapsed = middle end
  end
  local units, wanted = decide(amount - live)
  if units > 0 then
    local at = live > 0 and max(now, time_of(0)) or now
    for _ = 1, units do call('LPUSH', key, at) end
    call('LTRIM', key, 0, live + units - 1)
    call('PEXPIRE', key, ceil((at + period - now) / 1000))
  elseif units < 0 then
    call('LREM', key, -units, spent_at)
  end
  return wanted and time_of(amount - wanted) + period - now
end

-- Remembers the last turn that it gave: its units, its start, and when it was booked.
local function leaky_bucket(key, amount, burst, period)
  local cost, delays_request = cost, shadow == 0 and phase == BOTH
  local interval = ceil(period / amount)
  local last, start, booked = load(key)
  local delay = last and max(0, start + min(last, amount) * interval - now) or 0
  local longest = min(burst * interval, floor(patience))
  if delays_request then reply[2] = max(reply[2], delay) end
  local fits = delay <= longest and cost <= amount
  local units, wanted = decide(fits and cost + floor((longest - delay) / interval) or 0)
  if units > 0 then
    start = now + (delays_request and reply[2] or delay) -- Another bucket may hold it longer.
    delay = start + units * interval - now
    save(key, units, start, now, start + period)
  elseif units < 0 and booked == spent_at then -- An earlier turn stays a gap: others wait behind.
    save(key, 0, start, 0, max(now, start + period))
  end
  return wanted and min(delay, delay - longest + max(0, wanted - cost) * interval)
end

-- A sorted set of the requests in flight, by the end of their lease.
local function slots(key, amount, _, lease)
  -- A renewal must not bring back a slot that was released meanwhile.
  local holder, mode = string.sub(ARGV[1], holder_at), phase == SPEND_ONLY and 'XX' or 'CH'
  local units, wanted = decide(amount - call('ZCOUNT', key, now + 1, '+inf'))
  if units > 0 then
    call('ZADD', key, mode, now + lease, holder)
    call('ZREMRANGEBYSCORE', key, '-inf', now)
    call('PEXPIRE', key, lease / 1000)
  elseif units < 0 then
    call('ZREM', key, holder)
  end
  return wanted and 1000000 -- Nobody knows.
end

-- It comes before its rule's limits, so it learns how long they refuse. All that is one offence.
local function lock(key, _, _, quiet, spec)
  local at, rule, steps_at, may_start = 3 * index, rule, rest_at, op == SPEND and phase == TEST_ONLY
  local function length(step) return unpack('<d', spec, min(steps_at + 8 * step - 8, #spec - 7)) end
  local step, since, same_until = load(key)
  local ends = step and since + length(step) or 0
  local _, wanted = decide(now < ends and 0 or 1)
  local out_for = run_out[rule]
  if may_start and out_for and now >= max(ends, same_until or 0) then
    step = (step or 0) + 1
    ends, wanted, reply[at], reply[at + 1] = now + length(step), 1, 2, 0
    save(key, step, now, now + out_for, max(ends, now + out_for) + quiet)
  end
  return wanted and ends - now
end

local ALGORITHMS = {
  closed, token_bucket, fixed_window, sliding_window, sliding_log, leaky_bucket, slots, lock,
}

function next_meter()
  index = index + 1
  local at, spec, kind, amount, burst, period = 3 * index, ARGV[index + 1]
  kind, phase, shadow, hopeless, rule, capacity, amount, burst, period, cost, rest_at =
    unpack('<BBBBdddddd', spec)
  local rule, never = rule, hopeless == 1 and period
  local wait = ALGORITHMS[kind + 1](KEYS[index], amount, burst, period, spec) or 0
  if reply[at] > 0 and op ~= GIVE_BACK then
    wait = never or wait
    run_out[rule] = max(wait, run_out[rule])
  end
  reply[at + 2] = wait
end

if op == RESET then
  for _, key in ipairs(KEYS) do call('DEL', key) end
end
next_meter()
return reply
