#!lua flags=no-writes
-- Counts one page of a range without sending the entries.
-- KEYS: the stream. ARGV: from, to, page size.
-- Returns the count, the last id counted, and the stream's first id and removed entries at that moment.
local page = redis.call('XRANGE', KEYS[1], ARGV[1], ARGV[2], 'COUNT', ARGV[3])
local reply, stream = redis.call('XINFO', 'STREAM', KEYS[1]), {}
for index = 1, #reply, 2 do stream[reply[index]] = reply[index + 1] end
local last = #page > 0 and page[#page][1] or '0-0'
return {#page, last, stream['recorded-first-entry-id'], stream['entries-added'] - stream['length']}
