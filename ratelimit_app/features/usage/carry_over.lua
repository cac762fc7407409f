--!df flags=legacy-float
-- Adds what a client has used under a former counter to its present ones, and deletes the former.
--
-- KEYS  the former counter, and then the present ones
-- ARGV  the counter's kind, amount and period

local SLIDING_LOG = 4
local former, kind, amount, period = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])

local function add_logs(key)
  local times = redis.call('LRANGE', key, 0, -1)
  for _, time in ipairs(redis.call('LRANGE', former, 0, -1)) do times[#times + 1] = time end
  table.sort(times, function(a, b) return tonumber(a) < tonumber(b) end)
  for _, time in ipairs(times) do redis.call('LPUSH', key, time) end
  redis.call('LTRIM', key, 0, #times - 1)
end

-- The state with the later time is kept, and gains what still counts of the earlier one.
local function add_states(key)
  if redis.call('SET', key, redis.call('GET', former), 'NX') then return end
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
  -- The ledger does not know of what was added, so the counter's `base` is no longer known.
  if redis.call('STRLEN', key) > 32 then redis.call('SETRANGE', key, 48, struct.pack('<d', -1)) end
end

local lifetime = redis.call('PTTL', former) -- -2 if another process has moved it.
if lifetime <= 0 then return 0 end
local add = kind == SLIDING_LOG and add_logs or add_states
for index = 2, #KEYS do
  local key = KEYS[index]
  add(key)
  if lifetime > redis.call('PTTL', key) then redis.call('PEXPIRE', key, lifetime) end
end
return redis.call('DEL', former)
