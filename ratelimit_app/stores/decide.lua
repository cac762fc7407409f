--!df flags=legacy-float
-- Tests every meter of a request, then spends from all or none.
-- memory.py and algorithms.py do the same in Python; the tests hold the two to one model.
--
-- KEYS[i]  meter i's counter; and last, with ARGV[4], the line
-- ARGV[1]  the call and then each meter, packed as in redis.py
-- ARGV[2]  the request's name in concurrency slots, if it has one
-- ARGV[3]  ledger totals, if any: a meter's place, and what the ledger has for one window
-- ARGV[4]  for a `Limiter`, its `Turn`
-- Reply    now, delay, then for each meter: short, remaining, wait. Short is 0, 1, 2 for a new lock,
--          or 3 if it needs a restore. Remaining is -1 if the wait is in windows of mean length.
--          Last, for each quota with an allowance: its place, what it renews with, and its limit.
--
-- Times are whole microseconds. Numbers travel packed, because Lua's own text keeps 14 digits.
-- The first line has Dragonfly reply with integers, as Redis does. That has not been run.
-- A write that takes memory comes before any that frees it: a full Redis checks only the first.

local SPEND, LOOK, REFUND, RESET, MARK, FORESEE = 0, 1, 2, 3, 4, 5 -- Ops.
local BOTH, TEST_ONLY, SPEND_ONLY = 0, 1, 2 -- Phases.

local TOKEN_BUCKET, FIXED_WINDOW, SLIDING_WINDOW, SLIDING_LOG = 1, 2, 3, 4 -- Kinds.
local LEAKY_BUCKET, SLOTS, LOCK = 5, 6, 7
local OVERAGE = 2 -- A value of `in_ledger`, which is otherwise 0 or 1.
local LONGEST_OVERDRAFT, QUIET = 10 * 366 * 86400e6, 2e6

local op, asks_time, wants_restore, now, spent_at, max_wait, trusted_for, position =
  struct.unpack('<BBBdddd', ARGV[1])
if asks_time == 1 then
  -- Where TIME is refused, the caller's clock serves. No algorithm lets it run backwards.
  local time = redis.pcall('TIME')
  now = time[1] and time[1] * 1000000 + time[2] or math.floor(now)
end
local refunds_latest = spent_at == 0 -- No receipt says which spend is meant.
if refunds_latest then spent_at = now end
local longest_delay = 0 -- Of the leaky buckets that make this request wait.

-- Most counters are three numbers, of which the first is a count. An overdraft is a fourth.
local function load(key)
  local state = redis.call('GET', key)
  if not state then return end
  local count, second, third = struct.unpack('<ddd', state)
  return count, second, third, #state > 24 and struct.unpack('<d', state, 25) or 0, state
end

-- With no `lifetime`, the key exists and keeps its expiry. That takes Redis half the time.
local function save(key, count, second, third, lifetime, overdraft, more)
  local state = struct.pack('<ddd', count > 0 and count or 0, second, third)
  if more or (overdraft and overdraft > 0) then
    state = state .. struct.pack('<d', overdraft) .. (more or '')
  end
  if not lifetime then return redis.call('SETRANGE', key, '0', state) end
  redis.call('SET', key, state, 'PX', math.floor(lifetime / 1000) + 1)
end

-- A meter's ledger total, if it has one: see `LedgerTotal`. Its allowance stays packed.
local function ledger_total_of(index)
  for at = 1, #(ARGV[3] or ''), 60 do
    local place, used, start, ends, is_whole, restarts, intact_for, allowance =
      struct.unpack('<HdddBBdc24', ARGV[3], at)
    if place == index then
      return used, start, ends, is_whole == 1, restarts == 1, intact_for, allowance
    end
  end
end

-- The count starts again when the window ends, from what is still owed of an overdraft. `opened` is
-- when it last started from zero: older spends have nothing to refund. It is stored negative while
-- it needs a restore. A calendar window's extra numbers are its mean length, and three edges.
-- A quota of the ledger's stores four more numbers, and an allowance: see `FixedWindow`.
local function open_window(index, in_ledger, cost, amount, period, times, times_at)
  local key, length = KEYS[index], times > 0 and struct.unpack('<d', ARGV[1], times_at) or period
  local used, ends, opened, overdraft, state = load(key)
  if not used then used, ends, opened, overdraft = 0, 0, 0, 0 end
  local is_new, needs_restore, saved_ends = ends <= now, opened < 0, overdraft == 0 and ends
  local checked_at, unsure_since, base, doubt, allowance = 0, 0, -1, 0, ''
  local plan, renewed, allowance_is_for = amount, amount, nil
  if not is_new and #state > 32 then
    checked_at, unsure_since, base = struct.unpack('<ddd', state, 33)
    if #state > 56 then doubt, allowance = struct.unpack('<d', state, 57), state:sub(65) end
  end
  opened = math.abs(opened)
  local function owed() return math.max(0, math.min(overdraft, used - amount)) end

  if is_new then
    local start = now - now % period
    local next_end = start + period
    for place = 1, times - 1 do
      local edge = struct.unpack('<d', ARGV[1], times_at + 8 * place)
      start, next_end = place > 1 and next_end or edge - length, edge
      if edge > now then break end
    end
    local missed = math.max(0, math.floor((start - ends) / length + 0.5))
    used, ends = math.max(0, owed() - missed * amount), next_end
    overdraft, needs_restore = math.max(0, used - amount), in_ledger > 0
    if used == 0 then opened = now end
    if in_ledger > 0 then base = used end
  end

  local function write(lifetime)
    local checks = (base >= 0 or unsure_since > 0)
      and struct.pack('<dddd', checked_at, unsure_since, base, doubt) .. allowance
    save(key, used, ends, needs_restore and -opened or opened, lifetime, overdraft, checks)
  end
  local function add(units)
    if units < 0 and (spent_at < opened or used == 0) then
      if in_ledger == 0 or not needs_restore then return end
      doubt, units = doubt - units, 0
    end
    used = math.max(0, used + units)
    if unsure_since > 0 then unsure_since = now end
    if in_ledger == 0 and base >= 0 then base = math.max(0, base + units) end
    local most = in_ledger == OVERAGE and 0 or math.floor(LONGEST_OVERDRAFT / length) * renewed
    overdraft = math.max(0, math.min(overdraft + math.max(0, units), used - amount, most))
    local extra = overdraft > 0 and math.ceil(overdraft / renewed) + 1 or 0
    write((ends ~= saved_ends or extra > 0) and ends + extra * length - now)
  end
  local function wait_for(units)
    local later = owed() > 0 and math.ceil((owed() + units) / math.max(1, renewed)) - 1 or 0
    return ends + later * length - now, times > 0 and later > 0
  end

  local is_quiet = unsure_since > 0 and now - unsure_since >= QUIET
  local total, total_start, total_end, is_whole, restarts, intact_for, its_allowance =
    ledger_total_of(index)
  local is_checked = total and total_start <= now and now < total_end
  -- An empty allowance is stored too. A counter that lacks one was last checked by release 0.3.
  if is_checked then allowance = its_allowance end
  if allowance ~= '' and in_ledger > 0 and struct.unpack('<d', allowance) >= 0 then
    allowance_is_for, renewed, amount = struct.unpack('<ddd', allowance)
    local more = renewed == allowance_is_for and plan - renewed or 0
    renewed, amount = renewed + more, math.max(0, amount + more)
  end
  if is_checked then
    if restarts and ends ~= total_end then
      used, base, doubt, opened, needs_restore = 0, 0, 0, now, true
    end
    if needs_restore then ends = total_end end
    if 0 < checked_at and checked_at < now - intact_for then doubt = used end
    if total > used then
      if checked_at > 0 or op ~= SPEND then doubt = doubt + total - used end
      used, opened = total, math.min(opened, total_start)
    end
    if is_quiet and is_whole then
      if base < 0 then base = used - total end
      used = math.max(total + base, used - doubt)
      doubt, unsure_since = 0, 0
    else
      unsure_since = now
    end
    checked_at, needs_restore = now, false
    add(0)
  elseif op == MARK and not is_new then
    needs_restore, unsure_since, doubt = true, now, doubt + cost
    write()
  end
  local is_due = needs_restore or is_quiet or checked_at == 0 or checked_at < now - trusted_for
    or allowance == '' or (allowance_is_for or plan) ~= plan
  local stops_call = in_ledger > 0 and is_due and wants_restore == 1 and not total
  return amount - used, add, wait_for, nil, stops_call, allowance_is_for and renewed, amount
end

-- Reads any other counter. Like open_window, it returns the units that are free, and two functions:
-- add(units) spends, or refunds if negative; wait_for(units) is the time until so many are free.
-- A lock has `times` extra numbers at `times_at`: its steps.
local function open(key, kind, phase, is_shadow, cost, amount, burst, ceiling, period, times,
                    times_at)
  if kind == TOKEN_BUCKET then
    -- The level is units used times the period, so that it drains by a whole `amount` each
    -- microsecond. `opened` is when it was last empty: older spends have nothing to refund.
    -- An edit can leave the level over the ceiling. That is forgiven, but an overdraft is not.
    local level, saved_at, opened, overdraft = load(key)
    local full, as_of = burst * period, saved_at or now
    level = level and math.min(level, ceiling * period + overdraft) or 0
    if now > as_of then level, as_of = level - (now - as_of) * amount, now end
    if level <= 0 then level, opened = 0, now end
    local function add(units)
      if units < 0 and spent_at < opened then return end
      level = math.min(level + units * period, full + LONGEST_OVERDRAFT * amount)
      -- Kept for a period at least, in case an edit slows the refill. That is counted from the
      -- end of this quarter of a period, so that the next writes can leave the expiry alone.
      local quarter = as_of - as_of % (period / 4)
      local keeps_expiry = saved_at and saved_at >= quarter and level <= amount * period
        and level <= full and overdraft == 0
      overdraft = math.min((overdraft or 0) + math.max(0, units) * period, level - full)
      local expires = not keeps_expiry and math.max(quarter + 1.25 * period, as_of + level / amount)
      save(key, level, as_of, opened, expires and expires - now, overdraft)
    end
    local function wait_for(units)
      return as_of - now + math.ceil((level - full + units * period) / amount)
    end
    return math.floor((full - level) / period), add, wait_for

  elseif kind == SLIDING_WINDOW then
    -- The previous window's count weighs as much as that window still overlaps the last period.
    local current, previous, start = load(key)
    local this_start = now - now % period
    local is_new = not current or start < this_start
    if is_new then
      previous = start == this_start - period and current or 0
      current, start = 0, this_start
    end
    local left = start + period - now
    local function add(units)
      if units > 0 or spent_at >= start then
        current = current + units
      elseif spent_at >= start - period then
        previous = math.max(0, previous + units)
      end
      save(key, current, previous, start, is_new and left + period)
    end
    local function wait_for(units)
      local room = amount - units
      if current > room then return left + period - math.floor(room * period / current) end
      return left - math.floor((room - current) * period / previous)
    end
    return amount - current - math.ceil(previous * math.min(period, left) / period), add, wait_for

  elseif kind == SLIDING_LOG then
    -- A list with the time of each unit, newest first. A binary search counts the live ones.
    local function time_of(place) return tonumber(redis.call('LINDEX', key, place)) end
    local live, first_expired = 0, redis.call('LLEN', key)
    if first_expired > 0 and time_of(-1) > now - period then live = first_expired end
    while live < first_expired do
      local middle = math.floor((live + first_expired) / 2)
      if time_of(middle) > now - period then live = middle + 1 else first_expired = middle end
    end
    local function add(units)
      if units < 0 and refunds_latest then return redis.call('LTRIM', key, -units, -1) end
      if units < 0 then return redis.call('LREM', key, -units, spent_at) end
      local newest = live > 0 and math.max(now, time_of(0)) or now
      for _ = 1, units do redis.call('LPUSH', key, newest) end
      redis.call('LTRIM', key, 0, live + units - 1)
      redis.call('PEXPIRE', key, math.ceil((newest + period - now) / 1000))
    end
    return amount - live, add, function(units) return time_of(amount - units) + period - now end

  elseif kind == LEAKY_BUCKET then
    -- Stores the last turn that it gave: its units, its start, and when it was booked. What is
    -- spent without a test makes that turn longer. Units beyond the amount put off its start.
    local last_units, start, booked_at = load(key)
    local interval = math.ceil(period / amount)
    local delays_request = not is_shadow and phase == BOTH
    last_units = start and math.min(last_units, amount)
    local delay = start and math.max(0, start + last_units * interval - now) or 0
    local max_delay = math.min(burst * interval, math.floor(max_wait))
    if delays_request then longest_delay = math.max(longest_delay, delay) end
    local function add(units)
      if units > 0 then
        if phase ~= SPEND_ONLY or delay == 0 then booked_at = now end
        last_units = math.min(units, amount)
        delay = (delays_request and longest_delay or delay) + (units - last_units) * interval
        delay = math.min(delay, LONGEST_OVERDRAFT)
        save(key, last_units, now + delay, booked_at, delay + math.max(period, last_units * interval))
        delay = delay + last_units * interval
      elseif start and spent_at >= booked_at then -- Only the last turn: others wait behind the rest.
        local left = last_units + units
        save(key, left, math.max(0, start + math.min(0, left) * interval), booked_at)
      end
    end
    local function wait_for(units)
      return math.min(delay, delay - max_delay + math.max(0, units - cost) * interval)
    end
    local fits = delay <= max_delay and cost <= amount
    return fits and cost + math.floor((max_delay - delay) / interval) or 0, add, wait_for

  elseif kind == SLOTS then
    -- A sorted set of the requests in flight, by when their slots expire. A slot lasts a period.
    local slot_id = ARGV[2] or ''
    local function add(units)
      if units < 0 then return redis.call('ZREM', key, slot_id) end
      redis.call('ZADD', key, now + period, slot_id)
      redis.call('ZREMRANGEBYSCORE', key, '-inf', now)
      redis.call('PEXPIRE', key, period / 1000)
    end
    -- Nobody knows when a slot will be released, so the wait is a guess of one second.
    return amount - redis.call('ZCOUNT', key, now + 1, '+inf'), add, function() return 1000000 end

  elseif kind == LOCK then
    -- Stores the step of the last lock, its start, and the end of the refusal that caused it.
    -- The period is how long a step is remembered. A lock has no `add`, but a `start_lock`.
    local step, since, refused_until = load(key)
    local function length()
      return (struct.unpack('<d', ARGV[1], times_at + 8 * (math.min(step, times) - 1)))
    end
    local ends = step and since + length() or 0
    -- One run of refusals starts only one lock. Returns whether this one did.
    local function start_lock(refused_for)
      if now < math.max(ends, refused_until or 0) then return false end
      step = (step or 0) + 1
      ends = now + length()
      local lifetime = math.max(ends - now, refused_for) + period
      if op == SPEND then save(key, step, now, now + refused_for, lifetime) end
      return true
    end
    return now < ends and 0 or 1, nil, function() return ends - now end, start_lock
  end

  return 0 -- An amount of zero admits nothing, and has no counter.
end

-- The calls of a `Limiter` that wait for one client's counters, and its pause: see line.py.
-- In the hash, a waiter's name gives its place, and a place gives its start, cost, expiry and name.
-- It is made only for such a call, since making a function takes time.
local open_line = ARGV[4] and function(key, own_cost, patience, pause, name_at)
  local GRACE, SOON = 2e6, 1e4
  local waiter, before = string.sub(ARGV[4], name_at), redis.call('HGET', key, '')
  local first, last, joined, total, paused_until, expires = 1, 0, 0, 0, 0, 0
  if before then
    first, last, joined, total, paused_until, expires = struct.unpack('<dddddd', before)
  end
  if pause > 0 then paused_until = math.max(paused_until, now + pause) end

  local function read(place)
    local entry = place <= last and redis.call('HGET', key, place)
    if not entry then return end
    local start, cost, expiry = struct.unpack('<ddd', entry)
    return start, cost, expiry, string.sub(entry, 25)
  end
  local function remove(place, cost, name)
    redis.call('HDEL', key, place, name)
    total = total - cost
  end
  local first_start
  while first <= last do
    local start, cost, expiry, name = read(first)
    if start and expiry > now then first_start = start break end
    if start then remove(first, cost, name) end
    first = first + 1
  end
  local place = before and waiter ~= '' and tonumber(redis.call('HGET', key, waiter))
  local own_start = place and read(place)
  local ahead = own_start and math.min(own_start - first_start, total - own_cost) or total

  -- How long the line and the pause hold up one meter, and what they leave free.
  local function hold_up(kind, free, cost, capacity, amount, period, wait_for)
    local wait, others = 0, kind == SLOTS and math.ceil(ahead / own_cost) or ahead
    if others > 0 and free < cost + others then
      local at_once = math.min(cost + others, kind == LEAKY_BUCKET and cost or capacity)
      local later = cost + others - at_once
      if free < at_once then wait = wait_for(at_once) end
      if kind == TOKEN_BUCKET or kind == LEAKY_BUCKET then
        wait = wait + math.floor(later * period / amount)
      elseif kind ~= SLOTS then
        wait = wait + math.floor(math.max(0, later - math.max(0, free)) / amount) * period
      end
      if wait == 0 then wait = SOON end
    end
    return math.max(wait, paused_until - now), paused_until > now and 0 or free - others
  end

  -- `wait` is nil if the call was admitted.
  local function close(wait)
    if waiter ~= '' and op == SPEND and wait and 0 < patience and wait <= patience then
      if not place then
        last, own_start, joined, total = last + 1, joined, joined + own_cost, total + own_cost
        place = last
      end
      local entry = struct.pack('<ddd', own_start, own_cost, now + wait + GRACE) .. waiter
      redis.call('HSET', key, place, entry, waiter, place)
      expires = math.max(expires, now + wait + GRACE)
    elseif place and (op == SPEND or patience == 0) then
      local _, cost = read(place)
      remove(place, cost, waiter)
    end
    local state = struct.pack('<dddddd', first, last, joined, total, paused_until, expires)
    if total <= 0 and paused_until <= now then
      if before then redis.call('DEL', key) end
    elseif state ~= before then
      redis.call('HSET', key, '', state)
      redis.call('PEXPIRE', key, math.ceil((math.max(expires, paused_until) - now) / 1000))
    end
  end
  return hold_up, close
end

if op == RESET then
  for _, key in ipairs(KEYS) do redis.call('DEL', key) end
end

-- First test every meter.
local meters = {}
local refused_for = {} -- For each rule that has a meter short: its longest wait.
local is_refused = false
local hold_up, close_line, longest_wait, allowances
if open_line then hold_up, close_line = open_line(KEYS[#KEYS], struct.unpack('<ddd', ARGV[4])) end
for index = 1, #KEYS - (hold_up and 1 or 0) do
  -- A shadow rule's number is negative.
  local kind, phase, can_never_fit, in_ledger, times, rule, capacity, cost, amount, burst,
    ceiling, period, times_at = struct.unpack('<BBBBHddddddd', ARGV[1], position)
  position = times_at + 8 * times
  local free, add, wait_for, start_lock, needs_restore
  if kind == FIXED_WINDOW then
    local renewed
    free, add, wait_for, start_lock, needs_restore, renewed, amount =
      open_window(index, in_ledger, cost, amount, period, times, times_at)
    capacity, can_never_fit = amount, cost > amount and in_ledger ~= OVERAGE and 1 or 0
    if renewed then
      allowances = allowances or {}
      for _, number in ipairs({ index, renewed, amount }) do table.insert(allowances, number) end
    end
  else
    free, add, wait_for, start_lock =
      open(KEYS[index], kind, phase, rule < 0, cost, amount, burst, ceiling, period, times, times_at)
  end
  local wait, is_estimate -- Set only if the cost does not fit.
  if free < cost and phase ~= SPEND_ONLY and in_ledger ~= OVERAGE then
    if can_never_fit == 1 then wait = period else wait, is_estimate = wait_for(cost) end
    refused_for[rule] = math.max(wait, refused_for[rule] or 0)
    is_refused = is_refused or rule >= 0
  end
  if hold_up then
    local held, left = 0, free
    if add and can_never_fit == 0 then
      local room = in_ledger == OVERAGE and math.huge or free
      held, left = hold_up(kind, room, cost, capacity, amount, period, wait_for)
    end
    if held > 0 then free, is_refused = math.min(free, left), true end
    if held > (wait or 0) then wait, is_estimate = held, false end
    -- A slot's wait of a second is only a guess.
    local known = can_never_fit == 1 and math.huge or kind == SLOTS and (wait or 0) <= 1e6 and 0
    if wait then longest_wait = math.max(longest_wait or 0, known or wait) end
  end
  meters[index] = {
    phase = phase, rule = rule, capacity = capacity, cost = cost,
    free = free, wait = wait, add = add, wait_for = wait_for,
  }
  if start_lock and phase == TEST_ONLY then meters[index].start_lock = start_lock end
  if is_estimate then meters[index].is_estimate = true end
  if needs_restore then meters[index].needs_restore, op = true, LOOK end
end

-- Then commit, and report what is left.
local reply = { now, longest_delay, 0, 0, 0, nil, nil, nil, nil, nil, nil } -- Sized for 3 meters.
for index = 1, #meters do
  local meter = meters[index]
  local short = meter.needs_restore and 3 or meter.wait and 1 or 0
  local free, wait, is_estimate = meter.free, meter.wait, meter.is_estimate
  local pays = meter.phase == BOTH or meter.phase == SPEND_ONLY
  if op == REFUND then
    if meter.add then meter.add(-meter.cost) end
    wait, is_estimate = 0, false
  elseif (op == SPEND or op == FORESEE) and refused_for[meter.rule] then
    if meter.start_lock and meter.start_lock(refused_for[meter.rule]) then
      short, free, wait = 2, 0, meter.wait_for()
    end
  elseif op == SPEND and pays and not is_refused and meter.add then
    meter.add(meter.cost)
    free = free - meter.cost
  end
  if free < 0 then free = 0 end
  if not wait and free < meter.capacity then wait, is_estimate = meter.wait_for(free + 1) end
  reply[3 * index], reply[3 * index + 1] = short, is_estimate and -1 or free
  reply[3 * index + 2] = wait or 0
end
if close_line then close_line(longest_wait) end
if allowances then
  for place, number in ipairs(allowances) do reply[3 * #meters + 2 + place] = number end
end
return reply
