#!lua flags=no-writes
-- Reads the metadata of a group's last commit on each shard.
-- The roster's field commit:N holds the id of the commit's last entry, a space, and the metadata. A worker
-- of an older release commits without changing the field, so the field is valid only while no later entry
-- has been acknowledged.
-- KEYS: the roster, then every shard's stream. ARGV: the group.
-- Returns the shards that have metadata, each as its number and the metadata.
local group = ARGV[1]

local function is_last_commit(stream, id)
  local groups = redis.pcall('XINFO', 'GROUPS', stream)
  for _, info in ipairs(groups) do
    if info[2] == group then
      local delivered = redis.call('XRANGE', stream, '(' .. id, info[8], 'COUNT', 1)[1] -- last-delivered-id
      return not delivered or #redis.call('XPENDING', stream, group, delivered[1], delivered[1], 1) == 1
    end
  end
  return false
end

local roster, found = redis.call('HGETALL', KEYS[1]), {}
for index = 1, #roster, 2 do
  local shard = tonumber(string.match(roster[index], '^commit:(%d+)$'))
  local id, metadata = string.match(roster[index + 1], '^(%d+%-%d+) (.*)$')
  local stream = shard and KEYS[shard + 2]
  if stream and id and is_last_commit(stream, id) then found[#found + 1] = {shard, metadata} end
end
return found
