-- Tests every meter of a request, then spends from all or none.
-- memory.py and algorithms.py do the same in Python; the tests hold the two to one model.
--
-- KEYS[i]      meter i's counter
-- ARGV[1]      the call, packed as in redis.py
-- ARGV[i + 1]  meter i, packed likewise
-- Reply        now, delay, then for each meter: short (0, 1, or 2 for a new lock), remaining, wait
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

local function until_(moment) return max(1, ceil((moment - now) / 1000)) end

local function load(key)
  local state = call('GET', key)
  if state then return unpack('<ddd', state) end
end

local function save(key, a, b, c, expires)
  call('SET', key, pack('<ddd', a, b, c), 'PX', until_(expires))
end

-- Each algorithm returns the units free now, and two functions:
-- wait_for(units), the time until that many are free, and add(units), negative to give back.

local function closed()
  return 0, nil, function() end
end

-- The level is units used times the period, so that it drains by a whole `amount` each
-- microsecond. `opened` is when it was last empty: older spends have nothing to give back.
local function token_bucket(key, amount, burst, period)
  local level, at, opened = load(key)
  if level then
    level = max(0, min(level, burst * period) - max(0, now - at) * amount)
    at = max(at, now)
  else
    level, at = 0, now
  end
  if level == 0 then opened = now end
  return floor((burst * period - level) / period),
    function(units) return at - now + ceil((level - (burst - units) * period) / amount) end,
    function(units)
      if units < 0 and spent_at < opened then return end
      level = max(0, level + units * period)
      -- Kept for a period at least, in case an edit slows the refill.
      save(key, level, at, opened, at + max(period, level / amount))
    end
end

local function fixed_window(key, amount, _, period, _, _, spec, edges_at)
  local used, ends, opened = load(key)
  if not used or ends <= now then
    used, ends, opened = 0, now - now % period + period, now
    for position = edges_at, #spec, 8 do
      local edge = unpack('<d', spec, position)
      if edge > now then ends = edge break end
    end
  end
  return amount - used,
    function() return ends - now end,
    function(units)
      if units < 0 and spent_at < opened then return end
      used = max(0, used + units)
      save(key, used, ends, opened, ends)
    end
end

-- The last window's count weighs as much as that window still overlaps the period up to now.
local function sliding_window(key, amount, _, period)
  local current, previous, start = load(key)
  local this_start = now - now % period
  if not current or start < this_start then
    previous = start == this_start - period and current or 0
    current, start = 0, this_start
  end
  return amount - current - ceil(previous * min(period, start + period - now) / period),
    function(units)
      local room = amount - units
      if current > room then return start + 2 * period - floor(room * period / current) - now end
      return start + period - floor((room - current) * period / previous) - now
    end,
    function(units)
      if units > 0 or spent_at >= start then
        current = max(0, current + units)
      elseif spent_at >= start - period then
        previous = max(0, previous + units)
      end
      save(key, current, previous, start, start + 2 * period)
    end
end

-- A list with the time of each unit, newest first.
local function sliding_log(key, amount, _, period)
  local function time_of(index) return tonumber(call('LINDEX', key, index)) end
  local live, lapsed = 0, call('LLEN', key)
  if lapsed > 0 and time_of(-1) > now - period then live = lapsed end
  while live < lapsed do
    local middle = floor((live + lapsed) / 2)
    if time_of(middle) > now - period then live = middle + 1 else lapsed = middle end
  end
  return amount - live,
    function(units) return time_of(amount - units) + period - now end,
    function(units)
      if units < 0 then return call('LREM', key, -units, spent_at) end
      local at = live > 0 and max(now, time_of(0)) or now
      for _ = 1, units do call('LPUSH', key, at) end
      call('LTRIM', key, 0, live + units - 1)
      call('PEXPIRE', key, until_(at + period))
    end
end

-- Remembers the last turn that it gave: its units, its start, and when it was booked.
-- It also returns the delay until the next turn; `add` takes the delay that was chosen.
local function leaky_bucket(key, amount, burst, period, cost)
  local interval = ceil(period / amount)
  local last, start, booked = load(key)
  local delay = last and max(0, start + min(last, amount) * interval - now) or 0
  local longest = min(burst * interval, patience)
  return (delay > longest or cost > amount) and 0 or cost + floor((longest - delay) / interval),
    function(units) return min(delay, delay - longest + max(0, units - cost) * interval) end,
    function(units, chosen_delay)
      if units > 0 then
        start = now + (chosen_delay or delay)
        delay = start + units * interval - now
        save(key, units, start, now, start + period)
      elseif booked == spent_at then -- An earlier turn stays a gap: others wait behind it.
        save(key, 0, start, 0, start + period)
      end
    end,
    delay
end

-- A sorted set of the requests in flight, by the end of their lease.
local function slots(key, amount, _, lease, _, phase)
  local holder = string.sub(ARGV[1], holder_at)
  return amount - call('ZCOUNT', key, now + 1, '+inf'),
    function() return 1000000 end, -- Nobody knows.
    function(units)
      if units < 0 then return call('ZREM', key, holder) end
      -- A renewal must not bring back a slot that was released meanwhile.
      call('ZADD', key, phase == SPEND_ONLY and 'XX' or 'CH', now + lease, holder)
      call('ZREMRANGEBYSCORE', key, '-inf', now)
      call('PEXPIRE', key, until_(now + lease))
    end
end

-- `out_for` is how long the rule's limits refuse, if they do. Until then it is all one offence.
local function lock(key, _, _, quiet, _, phase, spec, steps_at, out_for)
  local function length(step) return unpack('<d', spec, min(steps_at + 8 * step - 8, #spec - 7)) end
  local step, since, same_until = load(key)
  local ends = step and since + length(step) or 0
  local may_start = op == SPEND and phase == TEST_ONLY
  local offence = may_start and out_for and now >= max(ends, same_until or 0)
  if offence then
    step = (step or 0) + 1
    ends = now + length(step)
    save(key, step, now, now + out_for, max(ends, now + out_for) + quiet)
  end
  return now < ends and 0 or 1, function() return ends - now end, nil, nil, offence
end

local ALGORITHMS = {
  [0] = closed, token_bucket, fixed_window, sliding_window, sliding_log, leaky_bucket, slots, lock,
}

if op == RESET then
  for _, key in ipairs(KEYS) do call('DEL', key) end
end

local meters, run_out, refused, delay = {}, {}, false, 0
for i, key in ipairs(KEYS) do
  local spec = ARGV[i + 1]
  local kind, phase, shadow, hopeless, rule, capacity, amount, burst, period, cost, rest_at =
    unpack('<BBBBdddddd', spec)
  local free, wait_for, add, own_delay, offence =
    ALGORITHMS[kind](key, amount, burst, period, cost, phase, spec, rest_at, run_out[rule])
  local delays_request = own_delay and shadow == 0 and phase == BOTH
  local short, wait = 0, 0
  if phase ~= SPEND_ONLY and (free < cost or hopeless == 1) then
    short, wait = offence and 2 or 1, hopeless == 1 and period or wait_for(cost)
    run_out[rule] = max(wait, run_out[rule] or 0)
    refused = refused or shadow == 0
  end
  if delays_request then delay = max(delay, own_delay) end
  meters[i] = {
    free = free, wait_for = wait_for, add = add, short = short, delays_request = delays_request,
    spends = phase == BOTH or phase == SPEND_ONLY, rule = rule, capacity = capacity, cost = cost, wait = wait,
  }
end

local reply = { now, delay }
for i, meter in ipairs(meters) do
  local free, wait = meter.free, meter.wait
  if op == SPEND and not refused and not run_out[meter.rule] and meter.spends then
    meter.add(meter.cost, meter.delays_request and delay)
    free = free - meter.cost
  end
  free = max(0, free)
  if meter.short == 0 and free < meter.capacity then wait = meter.wait_for(free + 1) end
  reply[3 * i], reply[3 * i + 1], reply[3 * i + 2] = meter.short, free, wait
  if op == GIVE_BACK then meter.add(-meter.cost) end
end
return reply
