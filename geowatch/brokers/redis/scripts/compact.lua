#!lua
-- Appends one record to a compacted topic, and deletes up to 100 obsolete entries whose delay has passed.
-- KEYS: the stream, the newest entry of each key, the obsolete entries by deletion time.
-- ARGV: the stream's number, the record's key, milliseconds to keep what it replaces,
--       milliseconds to keep the record itself (empty: for ever), whether the stream must exist,
--       then the entry's fields.
local shard = ARGV[1] .. ' '
-- Do not recreate a deleted topic: it would have no metadata, so it would never be compacted.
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
