#!lua
-- Makes a topic's empty streams, all or none.
-- KEYS: the topic's metadata, then its streams. ARGV: format, identity, compacted.
for index, key in ipairs(KEYS) do
  local kind = redis.call('TYPE', key).ok
  if index > 1 and kind == 'stream' then return 0 end
  local ours = index == 1 and kind == 'hash' and redis.call('HGET', key, 'geowatch')
  if kind ~= 'none' and not ours then
    return redis.error_reply('ERR ' .. key .. ' already holds a ' .. kind)
  end
end
for index = 2, #KEYS do
  -- The only way to make a stream without adding an entry.
  redis.call('XGROUP', 'CREATE', KEYS[index], 'geowatch-create', '0', 'MKSTREAM')
  redis.call('XGROUP', 'DESTROY', KEYS[index], 'geowatch-create')
end
redis.call('HSET', KEYS[1], 'geowatch', ARGV[1], 'identity', ARGV[2], 'compacted', ARGV[3], 'shards', #KEYS - 1)
return 1
