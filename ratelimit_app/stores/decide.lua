-- Tests every meter of a request, then spends from all or none.
-- memory.py and algorithms.py do the same in Python; the tests hold the two to one model.
--
-- KEYS[i]      meter i's counter
-- ARGV[1]      packed: op, the caller's clock (0 for Redis's own), the time of the spend to undo
-- ARGV[i + 1]  packed: kind, amount, burst, period, cost, then any calendar edges
-- Reply        now, then for each meter: short (0 or 1), remaining, wait
--
-- Times are whole microseconds. Numbers travel packed because Lua's own text keeps 14 digits.

local call, pack, unpack = redis.call, struct.pack, struct.unpack
local min, max, floor, ceil = math.min, math.max, math.floor, math.ceil
local SPEND, GIVE_BACK, RESET = 0, 2, 3

local op, now, spent_at = unpack('<Bdd', ARGV[1])
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end

local function load(key)
  local state = call('GET', key)
  if state then return unpack('<ddd', state) end
end

local function save(key, a, b, c, ends)
  call('SET', key, pack('<ddd', a, b, c), 'PX', max(1, ceil((ends - now) / 1000)))
end

-- Each algorithm returns the units free now, and two functions:
-- wait_for(units), the time until that many are free, and add(units), negative to give back.

local function closed(_, _, _, period)
  return 0, function() return period end, function() end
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

local function fixed_window(key, amount, _, period, _, spec, offset)
  local used, ends, opened = load(key)
  if not used or ends <= now then
    used, ends, opened = 0, now - now % period + period, now
    for position = offset, #spec, 8 do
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

local ALGORITHMS = { [0] = closed, token_bucket, fixed_window }

if op == RESET then
  for _, key in ipairs(KEYS) do call('DEL', key) end
end

local meters, refused = {}, false
for i, key in ipairs(KEYS) do
  local spec = ARGV[i + 1]
  local kind, amount, burst, period, cost, offset = unpack('<Bdddd', spec)
  local free, wait_for, add = ALGORITHMS[kind](key, amount, burst, period, cost, spec, offset)
  meters[i] = { free, cost, burst, wait_for, add }
  refused = refused or free < cost
end

local reply = { now }
for i, meter in ipairs(meters) do
  local free, cost, capacity, wait_for, add = meter[1], meter[2], meter[3], meter[4], meter[5]
  local short, wait = free < cost, 0
  if op == GIVE_BACK then
    add(-cost)
  elseif op == SPEND and not refused then
    add(cost)
    free = free - cost
  end
  free = max(0, free)
  if short then
    wait = wait_for(cost)
  elseif free < capacity then
    wait = wait_for(free + 1)
  end
  reply[3 * i - 1], reply[3 * i], reply[3 * i + 1] = short and 1 or 0, free, wait
end
return reply
