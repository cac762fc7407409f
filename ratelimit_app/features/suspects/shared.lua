--!df flags=legacy-float
-- Adds to the clients that have reached a limit on failures, and returns those added since a position.
--
-- KEYS   the clients by position; the same by their end; and the end of those that found no room
-- ARGV   the most clients, the time, the caller's position, and then each new client and its end
-- Reply  the end of those that found no room, the new position, and then each client and its end
--
-- Times are whole seconds. Positions are microseconds, so that they also grow after a flush.

local by_position, by_end, overflow = KEYS[1], KEYS[2], KEYS[3]
local most, now, position = tonumber(ARGV[1]), tonumber(ARGV[2]), ARGV[3]

local function keep_until(key, ends)
  if redis.call('TTL', key) < ends - now then redis.call('EXPIRE', key, ends - now) end
end

if #ARGV > 3 then
  for _, client in ipairs(redis.call('ZRANGEBYSCORE', by_end, '-inf', now, 'LIMIT', 0, 100)) do
    redis.call('ZREM', by_position, client)
    redis.call('ZREM', by_end, client)
  end
  local time = redis.pcall('TIME')
  local last = tonumber(redis.call('ZRANGE', by_position, -1, -1, 'WITHSCORES')[2]) or 0
  last = math.max(last, time[1] and time[1] * 1e6 + time[2] or now * 1e6)
  for at = 4, #ARGV, 2 do
    local client, ends = ARGV[at], tonumber(ARGV[at + 1])
    local before = tonumber(redis.call('ZSCORE', by_end, client))
    if before or redis.call('ZCARD', by_end) < most then
      last = last + 1
      redis.call('ZADD', by_position, last, client)
      redis.call('ZADD', by_end, math.max(ends, before or 0), client)
      keep_until(by_position, ends)
      keep_until(by_end, ends)
    elseif ends > (tonumber(redis.call('GET', overflow)) or 0) then
      redis.call('SET', overflow, ends, 'EX', ends - now)
    end
  end
end

local reply = { tonumber(redis.call('GET', overflow)) or 0, tonumber(position) }
local found = redis.call('ZRANGEBYSCORE', by_position, '(' .. position, '+inf', 'WITHSCORES')
for at = 1, #found, 2 do
  reply[2] = tonumber(found[at + 1])
  reply[at + 2], reply[at + 3] = found[at], tonumber(redis.call('ZSCORE', by_end, found[at])) or 0
end
return reply
