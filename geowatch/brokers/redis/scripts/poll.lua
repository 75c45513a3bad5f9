#!lua flags=allow-oom
-- Starts a poll: renews a member's lease and rebalances its shards. A member calls this only
-- between batches, so it never gives up a shard that it is working on.
-- KEYS: the roster, then every shard's stream. ARGV: group, member, lease in milliseconds, whether to
--       delete former consumers (0 or 1).
-- Returns the member's shards, each as its number, how many entries are pending there, and whether this
-- call took it (0 or 1).
local roster, shards, group, me = KEYS[1], #KEYS - 1, ARGV[1], ARGV[2]
-- Fails before anything is written if the topic has been deleted.
redis.call('XPENDING', KEYS[2], group)
local format = redis.call('HGET', roster, 'geowatch')
if format and format ~= '1' then return redis.error_reply('ERR a newer geowatch shares this group') end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('HSET', roster, 'geowatch', '1', 'member:' .. me, string.format('%d', now + ARGV[3]))

local fields, alive, owners, members, rank = redis.call('HGETALL', roster), {}, {}, 0, 0
for index = 1, #fields, 2 do
  local kind, name = string.match(fields[index], '^(%a+):(.*)')
  if kind == 'shard' then
    owners[tonumber(name)] = fields[index + 1]
  elseif kind == 'member' and tonumber(fields[index + 1]) < now then
    redis.call('HDEL', roster, fields[index])
  elseif kind == 'member' then
    alive[name], members = true, members + 1
    if name < me then rank = rank + 1 end
  end
end

local share = math.floor(shards / members) + (rank < shards % members and 1 or 0)
local mine = {}
for shard = 0, shards - 1 do
  if owners[shard] == me then
    if #mine < share then mine[#mine + 1] = shard else redis.call('HDEL', roster, 'shard:' .. shard) end
  end
end
for shard = 0, shards - 1 do
  if #mine < share and not alive[owners[shard] or ''] then
    redis.call('HSET', roster, 'shard:' .. shard, me)
    mine[#mine + 1] = shard
  end
end

for index, shard in ipairs(mine) do
  local stream = KEYS[shard + 2]
  local pending = redis.call('XPENDING', stream, group)[1]
  -- Deleting a consumer forgets its pending entries, so this is done only when there are none.
  if pending == 0 and ARGV[4] == '1' then
    for _, consumer in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
      if consumer[2] ~= me then redis.call('XGROUP', 'DELCONSUMER', stream, group, consumer[2]) end
    end
  end
  mine[index] = {shard, pending, owners[shard] == me and 0 or 1}
end
return mine
