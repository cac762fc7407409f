-- Moves what a client has used under a meter's former counters into its counter. For a call that
-- has former counters, this is put before decide.lua, and the two run as one script.
--
-- KEYS     the counters, as decide.lua takes them, and then all the former ones
-- ARGV[4]  the number of counters, then for each former one: its meter's place, kind, amount, period

local counters, next_former = struct.unpack('<H', ARGV[4])

local function add_logs(key, former)
  local times = redis.call('LRANGE', key, 0, -1)
  for _, time in ipairs(redis.call('LRANGE', former, 0, -1)) do times[#times + 1] = time end
  table.sort(times, function(a, b) return tonumber(a) < tonumber(b) end)
  for _, time in ipairs(times) do redis.call('LPUSH', key, time) end
  redis.call('LTRIM', key, 0, #times - 1)
end

-- The state with the later time is kept, and gains what still counts of the earlier one.
local function add_states(key, former, kind, amount, period)
  local TOKEN_BUCKET, FIXED_WINDOW, SLIDING_WINDOW = 1, 2, 3
  local later = { struct.unpack('<ddd', redis.call('GET', key)) }
  local earlier = { struct.unpack('<ddd', redis.call('GET', former)) }
  local time = kind == SLIDING_WINDOW and 3 or 2
  if later[time] < earlier[time] then later, earlier = earlier, later end
  local gap = later[time] - earlier[time]

  if kind == TOKEN_BUCKET then
    later[1] = later[1] + math.max(0, earlier[1] - gap * amount)
  elseif kind == FIXED_WINDOW and gap == 0 then
    later[1] = later[1] + earlier[1]
  elseif kind == SLIDING_WINDOW and gap == 0 then
    later[1], later[2] = later[1] + earlier[1], later[2] + earlier[2]
  elseif kind == SLIDING_WINDOW and gap == period then
    later[2] = later[2] + earlier[1]
  end
  redis.call('SETRANGE', key, 0, struct.pack('<ddd', later[1], later[2], later[3]))
end

for index = counters + 1, #KEYS do
  local SLIDING_LOG = 4
  local place, kind, amount, period
  place, kind, amount, period, next_former = struct.unpack('<HBdd', ARGV[4], next_former)
  local key, former = KEYS[place], KEYS[index]
  local lifetime = redis.call('PTTL', former) -- -2 if there is no such key.

  if lifetime ~= -2 and redis.call('EXISTS', key) == 0 then
    redis.call('RENAME', former, key)
  elseif lifetime ~= -2 then
    local add = kind == SLIDING_LOG and add_logs or add_states
    add(key, former, kind, amount, period)
    if lifetime > math.max(0, redis.call('PTTL', key)) then redis.call('PEXPIRE', key, lifetime) end
    redis.call('DEL', former)
  end
end

local KEYS = { unpack(KEYS, 1, counters) }
