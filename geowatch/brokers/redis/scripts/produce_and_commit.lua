#!lua
-- Produces the output records and commits (XACK) the polled entries, in one atomic step.
-- Redis has no rollback, so every check comes first and the acknowledgement last. The first line makes
-- Redis refuse the whole script when memory is full, and let it finish once it has begun.
-- KEYS: the roster, the input streams, the output streams.
-- ARGV: group, member, number of inputs; for each input its shard, a count and that many ids; for each
--       output whether it must exist, its maximum length (0: no limit) and its number of entries;
--       then for each entry, output by output, a width and that many names and values.
local call, group, me, inputs = redis.call, ARGV[1], ARGV[2], tonumber(ARGV[3])

local at, polled = 4, {}
for input = 1, inputs do
  local stream, count, first = KEYS[1 + input], tonumber(ARGV[at + 1]), ARGV[at + 2]
  if call('HGET', KEYS[1], 'shard:' .. ARGV[at]) ~= me then return {'fenced', stream} end
  if #call('XPENDING', stream, group, first, first, 1) == 0 then return {'fenced', stream} end
  if not redis.acl_check_cmd('XACK', stream, group, first) then return {'denied', 'xack'} end
  polled[input] = {at + 2, at + 1 + count}
  at = at + 2 + count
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

for input, ids in ipairs(polled) do
  for from = ids[1], ids[2], 1000 do
    call('XACK', KEYS[1 + input], group, unpack(ARGV, from, math.min(from + 999, ids[2])))
  end
end
return {'committed', ''}
