--!df flags=legacy-float
-- The steps of the exchange between a site's processes that must be atomic. See exchange.py.
-- A script, not MULTI: an ACL that refused MULTI would still run the commands after it.
--
-- ARGV[1] names the step, and ARGV[2] is the seconds for which keys are kept. The step gets the other
-- arguments. Each step's comment begins with its keys.

local LIFETIME = tonumber(ARGV[2])
local steps = {}

-- A sender's batch is lost if it is neither saved nor waiting, as after a flush or a failover.
local function is_lost(batches, saved, number, id)
  if id == '' or tonumber(redis.call('GET', saved) or 0) >= tonumber(number) then return false end
  return #redis.call('XRANGE', batches, id, id) == 0
end

-- publication, lease, doubt, batches, saved. The lease holds the keeper's rank, a digit, and name.
function steps.check_in(sender, rank, database, lease_seconds, doubt_seconds, number, id)
  local lease, is_doubted, saved = unpack(redis.call('MGET', KEYS[2], KEYS[3], KEYS[5]))
  local keeper = lease and lease:sub(2)
  if rank ~= '' and (not lease or keeper == sender or rank > lease:sub(1, 1)) then
    keeper = sender
    redis.call('SET', KEYS[2], rank .. sender, 'EX', lease_seconds)
    if database == 'down' then
      is_doubted = redis.call('SET', KEYS[3], 1, 'EX', doubt_seconds)
    elseif database == 'up' and is_doubted then
      is_doubted = false
      redis.call('DEL', KEYS[3])
    end
  elseif keeper == sender then
    keeper = false
    redis.call('DEL', KEYS[2])
  end
  return {
    redis.call('HGET', KEYS[1], 'digests') or '{}', keeper or '', is_doubted and 1 or 0,
    tonumber(saved or 0), is_lost(KEYS[4], KEYS[5], number, id) and 1 or 0,
  }
end

-- server, quotas, restart. Returns the milliseconds since either changed, and since a restart or -1.
function steps.note(server, quotas)
  local function age(key) return LIFETIME * 1000 - math.max(0, redis.call('PTTL', key)) end
  local before = redis.call('GET', KEYS[1])
  if before ~= server then
    redis.call('SET', KEYS[1], server, 'EX', LIFETIME)
    if before and before ~= '?' and server ~= '?' then
      redis.call('SET', KEYS[3], 1, 'EX', LIFETIME)
    end
  end
  if quotas ~= '' and redis.call('GET', KEYS[2]) ~= quotas then
    redis.call('SET', KEYS[2], quotas, 'EX', LIFETIME)
  end
  local has_restarted = redis.call('EXISTS', KEYS[3]) == 1
  return { math.min(age(KEYS[1]), age(KEYS[2])), has_restarted and age(KEYS[3]) or -1 }
end

-- publication. It fails if another process has published since `expected` was read.
function steps.publish(expected, digests, ...)
  if (redis.call('HGET', KEYS[1], 'digests') or '{}') ~= expected then return 0 end
  redis.call('HSET', KEYS[1], 'digests', digests, ...)
  redis.call('EXPIRE', KEYS[1], LIFETIME)
  return 1
end

-- leader. It names the site that services follow.
function steps.lead(version, site, ids)
  -- Services of earlier releases watch `stamp`, and then find that the version is too new.
  redis.call('HSET', KEYS[1], 'version', version, 'site', site, 'ids', ids, 'stamp', site)
  redis.call('EXPIRE', KEYS[1], LIFETIME)
  return 1
end

-- Each site's lease and batches. Gives 1 for each that has no keeper, and a batch in its range.
function steps.without_keeper(last, ...)
  local found = {}
  for place, first in ipairs({ ... }) do
    local is_kept = redis.call('EXISTS', KEYS[2 * place - 1]) == 1
    found[place] = is_kept and 0 or #redis.call('XRANGE', KEYS[2 * place], first, last, 'COUNT', 1)
  end
  return found
end

-- batches, size, saved. A batch never follows a lost one, since only the last number is recorded.
function steps.leave(sender, number, body, max_bytes, previous_number, previous_id)
  if is_lost(KEYS[1], KEYS[3], previous_number, previous_id) then return 'lost' end
  local size = redis.call('XLEN', KEYS[1]) > 0 and tonumber(redis.call('GET', KEYS[2])) or 0
  if size > tonumber(max_bytes) then return 'full' end
  local id = redis.call('XADD', KEYS[1], '*', 'sender', sender, 'number', number, 'body', body)
  redis.call('SET', KEYS[2], size + #body, 'EX', LIFETIME)
  redis.call('EXPIRE', KEYS[1], LIFETIME)
  return id
end

-- batches, size, and each batch's `saved`. The further arguments are each batch's id, number and size.
function steps.confirm(saved_seconds, ...)
  local given, freed = { ... }, 0
  for place = 1, #given / 3 do
    local id, number, size = unpack(given, 3 * place - 2, 3 * place)
    freed = freed + redis.call('XDEL', KEYS[1], id) * size
    redis.call('SET', KEYS[2 + place], number, 'EX', saved_seconds)
  end
  local left = (tonumber(redis.call('GET', KEYS[2])) or 0) - freed
  redis.call('SET', KEYS[2], math.max(0, left), 'EX', LIFETIME)
  return 1
end

-- Any stream of short-lived messages.
function steps.post(most, seconds, text)
  local id = redis.call('XADD', KEYS[1], 'MAXLEN', most, '*', 'text', text)
  redis.call('EXPIRE', KEYS[1], seconds)
  return id
end

return steps[ARGV[1]](unpack(ARGV, 3))
