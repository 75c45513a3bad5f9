#!lua flags=allow-oom
-- Renews the lease of a member that is working on a batch. No shard changes its owner.
-- KEYS: the roster, then every shard's stream. ARGV: group, member, lease in milliseconds.
local field, time = 'member:' .. ARGV[2], redis.call('TIME')
if not redis.call('HGET', KEYS[1], field) then return 0 end
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('HSET', KEYS[1], field, string.format('%d', now + ARGV[3]))
return 1
