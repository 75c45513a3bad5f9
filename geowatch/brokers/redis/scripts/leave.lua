#!lua flags=allow-oom
-- Removes a member from the roster, so that its shards are free at once.
-- KEYS: the roster, then every shard's stream. ARGV: group, member.
local roster, group, me = KEYS[1], ARGV[1], ARGV[2]
redis.call('HDEL', roster, 'member:' .. me)
for shard = 0, #KEYS - 2 do
  local stream = KEYS[shard + 2]
  if redis.call('HGET', roster, 'shard:' .. shard) == me then redis.call('HDEL', roster, 'shard:' .. shard) end
  -- Deleting a consumer forgets its pending entries, which the next owner must still claim.
  local pending = redis.pcall('XPENDING', stream, group, '-', '+', 1, me)
  if not pending.err and #pending == 0 then redis.call('XGROUP', 'DELCONSUMER', stream, group, me) end
end
return 1
