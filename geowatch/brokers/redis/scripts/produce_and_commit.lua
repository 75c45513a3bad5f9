#!lua
-- Produces the output records and commits (XACK) the polled entries, in one atomic step.
-- Redis has no rollback, so every check comes first and the acknowledgement last. The first line makes
-- Redis refuse the whole script when memory is full, and let it finish once it has begun.
-- KEYS: the roster, the input streams, the output streams.
-- ARGV: group, member, number of inputs; for each input its shard, the commit's metadata (may be empty), a
--       count and that many ids; for each output whether it must exist, its maximum length (0: no limit)
--       and its number of entries; then for each entry, output by output, a width and that many names and
--       values.
local call, group, me, inputs = redis.call, ARGV[1], ARGV[2], tonumber(ARGV[3])

-- Returns the id up to which the group has acknowledged every entry.
local function acknowledged(stream)
  local oldest = call('XPENDING', stream, group)[2]
  if oldest then
    local before = call('XREVRANGE', stream, '(' .. oldest, '-', 'COUNT', 1)[1]
    return before and before[1] or '0-0'
  end
  for _, info in ipairs(call('XINFO', 'GROUPS', stream)) do
    if info[2] == group then return info[8] end -- last-delivered-id
  end
end

local at, polled = 4, {}
for input = 1, inputs do
  local stream, shard, metadata, count = KEYS[1 + input], ARGV[at], ARGV[at + 1], tonumber(ARGV[at + 2])
  local first, last = at + 3, at + 2 + count
  if call('HGET', KEYS[1], 'shard:' .. shard) ~= me then return {'fenced', stream} end
  if count > 0 then
    if #call('XPENDING', stream, group, ARGV[first], ARGV[first], 1) == 0 then return {'fenced', stream} end
    if not redis.acl_check_cmd('XACK', stream, group, ARGV[first]) then return {'denied', 'xack'} end
  end
  -- metadata.lua describes this format.
  local commit = metadata ~= '' and (count > 0 and ARGV[last] or acknowledged(stream)) .. ' ' .. metadata
  polled[input] = {first = first, last = last, field = 'commit:' .. shard, commit = commit}
  at = last + 1
end

local outputs = {}
for output = inputs + 2, #KEYS do
  local stream = KEYS[output]
  local kind = call('TYPE', stream).ok
  if kind ~= 'stream' and (kind ~= 'none' or ARGV[at] == '1') then return {'missing', stream} end
  if ARGV[at + 1] ~= '0' and not redis.acl_check_cmd('XTRIM', stream, 'MAXLEN', 0) then
    return {'denied', 'xtrim'}
  end
  outputs[#outputs + 1] = {stream, ARGV[at + 1], tonumber(ARGV[at + 2])}
  at = at + 3
end

for _, output in ipairs(outputs) do
  local stream = output[1]
  for _ = 1, output[3] do
    local last = at + ARGV[at]
    call('XADD', stream, '*', unpack(ARGV, at + 1, last))
    at = last + 1
  end
  if output[2] ~= '0' then call('XTRIM', stream, 'MAXLEN', '~', output[2]) end
end

for input, own in ipairs(polled) do
  for from = own.first, own.last, 1000 do
    call('XACK', KEYS[1 + input], group, unpack(ARGV, from, math.min(from + 999, own.last)))
  end
  if own.commit then call('HSET', KEYS[1], own.field, own.commit) else call('HDEL', KEYS[1], own.field) end
end
return {'committed', ''}
