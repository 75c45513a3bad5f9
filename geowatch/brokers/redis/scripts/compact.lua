#!lua
-- Appends one record to a compacted topic, and deletes a few entries whose time has come.
-- KEYS: the stream, the newest entry of each key, the obsolete entries by when they may go.
-- ARGV: the stream's number, the record's key, milliseconds to keep what it replaces,
--       milliseconds to keep the record itself (empty: for good), whether the stream must exist,
--       then the entry's fields.
local shard = ARGV[1] .. ' '
-- A deleted topic that this brought back would have no description, and so never be compacted again.
if ARGV[5] == '1' and redis.call('TYPE', KEYS[1]).ok ~= 'stream' then return false end
local id = redis.call('XADD', KEYS[1], '*', unpack(ARGV, 6))
local now = tonumber(string.match(id, '%d+'))
local replaced = redis.call('HGET', KEYS[2], shard .. ARGV[2])
if replaced then redis.call('ZADD', KEYS[3], now + ARGV[3], shard .. replaced) end
if ARGV[4] == '' then
  redis.call('HSET', KEYS[2], shard .. ARGV[2], id)
else
  redis.call('HDEL', KEYS[2], shard .. ARGV[2])
  redis.call('ZADD', KEYS[3], now + ARGV[4], shard .. id)
end
for _, due in ipairs(redis.call('ZRANGE', KEYS[3], '-inf', now, 'BYSCORE', 'LIMIT', 0, 100)) do
  if string.sub(due, 1, #shard) == shard then
    redis.call('XDEL', KEYS[1], string.sub(due, #shard + 1))
    redis.call('ZREM', KEYS[3], due)
  end
end
return id
